name: sigterm-handler-starved
description: The handler does not run while the rank waits for a stuck peer.
tags: [gallery]
run: sigterm_handler_starved.py
faults:
  - {do: hang, rank: 1, at: all_reduce, nth: 2}
  - {do: signal, signal: SIGTERM, rank: 0, at: all_reduce, nth: 2, later: 1s}
expect:
  ranks:
    0: {exit: 143, within: 10s}
known_bug:
  fails: [outcome, hang]
  match: 'rank 0 had not left .* got SIGTERM'
  link: https://github.com/Lightning-AI/pytorch-lightning/issues/16307
---
name: sigterm-handler-starved-fixed
description: A rank that polls gets to run its handler.
tags: [gallery]
run: sigterm_handler_starved.py --fixed
faults:
  - {do: hang, rank: 1, at: all_reduce, nth: 2}
  - {do: signal, signal: SIGTERM, rank: 0, at: all_reduce, nth: 2, later: 1s}
expect:
  ranks:
    0: {exit: 143, within: 10s}
