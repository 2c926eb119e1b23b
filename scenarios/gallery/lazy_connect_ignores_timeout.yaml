name: lazy-connect-ignores-timeout
description: A rank waits for a dead peer for several times its 2 s timeout.
tags: [gallery, slow]
run: lazy_connect_ignores_timeout.py
store: external
faults:
  - {do: kill, rank: 1, at: all_reduce}
expect:
  unblocked_within: 4s
  ranks:
    survivors: {exit: nonzero}
repeat: 11  # the survivor is the listener in half of the runs
known_bug:
  fails: [unblock]
  match: 'rank 0 stayed blocked .* after rank 1 was killed'
  link: https://github.com/pytorch/gloo/issues/520
---
name: lazy-connect-ignores-timeout-fixed
description: A connected rank notices at once that its peer has died.
tags: [gallery]
run: lazy_connect_ignores_timeout.py --fixed
store: external
faults:
  - {do: kill, rank: 1, at: all_reduce}
expect:
  unblocked_within: 4s
  ranks:
    survivors: {exit: nonzero}
