name: recovery-abort-frees-the-waiter
description: faultlab.recovery.abort wakes the waiter that torch's own abort leaves blocked.
tags: [abort]
run: reduce.py
faults:
  - {do: hang, rank: 1, at: all_reduce}
  - {do: abort, via: faultlab, rank: 0, at: all_reduce, when: blocked}
expect:
  ranks:
    0: {exit: 1, raises: RuntimeError, match: aborted by faultlab.recovery}
