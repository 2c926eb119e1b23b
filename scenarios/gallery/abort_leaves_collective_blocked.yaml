name: abort-leaves-collective-blocked
description: A rank stays in its collective after its watchdog has aborted the group.
tags: [gallery]
run: abort_leaves_collective_blocked.py
faults:
  - {do: hang, rank: 1, at: all_reduce}
expect:
  abort_within: 5s
  ranks:
    survivors: {raises: RuntimeError, match: aborted}
known_bug:
  fails: [abort, hang]
  match: 'abort of the group .* blocked in all_reduce'
  link: https://github.com/pytorch/gloo/issues/388
---
name: abort-leaves-collective-blocked-fixed
description: The abort makes the collective raise.
tags: [gallery]
run: abort_leaves_collective_blocked.py --fixed
faults:
  - {do: hang, rank: 1, at: all_reduce}
expect:
  abort_within: 5s
  ranks:
    survivors: {raises: RuntimeError, match: aborted}
