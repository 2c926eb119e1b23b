name: new-group-on-subset
description: Ranks that skip a new_group number their groups differently.
tags: [gallery, slow]
run: new_group_on_subset.py
ranks: 3
comm_timeout: 3s
known_bug:
  fails: [mismatch, hang, outcome]
  match: 'rank 2 issued new_group of ranks 1, 2 .* new_group of ranks 0, 1'
  link: https://github.com/pytorch/pytorch/issues/25390
---
name: new-group-on-subset-fixed
description: Every rank calls every new_group.
tags: [gallery]
run: new_group_on_subset.py --fixed
ranks: 3
