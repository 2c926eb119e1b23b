name: child-outlives-rank
description: A terminated rank leaves its helper running.
tags: [gallery]
run: child_outlives_rank.py
faults:
  - {do: signal, signal: SIGTERM, rank: 1, at: all_reduce, nth: 3}
expect:
  leak_grace: 2s
  ranks:
    survivors: {exit: nonzero}
known_bug:
  fails: [leak]
  match: 'a process outlived rank 1'
  link: https://github.com/pytorch/pytorch/issues/92151
---
name: child-outlives-rank-fixed
description: The helper dies with its rank.
tags: [gallery]
run: child_outlives_rank.py --fixed
faults:
  - {do: signal, signal: SIGTERM, rank: 1, at: all_reduce, nth: 3}
expect:
  leak_grace: 2s
  ranks:
    survivors: {exit: nonzero}
