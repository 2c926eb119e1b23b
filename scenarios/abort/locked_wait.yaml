name: lock-keeps-abort-from-wait
description: wait holds the lock that abort needs, so abort never interrupts it.
tags: [abort]
run: locked_wait.py
comm_timeout: 3s
time_limit: 15s
faults:
  - {do: hang, rank: 1, at: send}
  - {do: abort, via: torch, rank: 0, at: recv, when: blocked}
known_bug: {fails: [abort], link: 'https://github.com/pytorch/pytorch/pull/29928'}
