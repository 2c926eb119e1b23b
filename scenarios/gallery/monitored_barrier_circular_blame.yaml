name: monitored-barrier-circular-blame
description: Rank 1 is stuck, and rank 2's error points at rank 0.
tags: [gallery, slow]
run: monitored_barrier_circular_blame.py
ranks: 3
store: external
faults:
  - {do: hang, rank: 1, at: 'call:__main__.validate'}
expect:
  ranks:
    survivors: {raises: RuntimeError, match: Ranks 1 failed}
known_bug:
  fails: [outcome]
  match: 'check rank 0 logs'
  link: https://github.com/pytorch/pytorch/issues/83289
---
name: monitored-barrier-circular-blame-fixed
description: Every error names the rank that is stuck.
tags: [gallery, slow]
run: monitored_barrier_circular_blame.py --fixed
ranks: 3
store: external
faults:
  - {do: hang, rank: 1, at: 'call:__main__.validate'}
expect:
  ranks:
    survivors: {raises: RuntimeError, match: Ranks 1 failed}
