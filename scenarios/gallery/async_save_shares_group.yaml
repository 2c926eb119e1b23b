name: async-save-shares-group
description: One rank's background save meets the other's training step.
tags: [gallery, slow]
run: async_save_shares_group.py
preload: [torch._dynamo, torch.distributed.checkpoint]
faults:  # the save goes first on rank 0, and training on rank 1
  - {do: delay, rank: 0, at: all_reduce, duration: 2s}
  - {do: delay, rank: 1, at: all_gather, duration: 2s}
known_bug:
  fails: [mismatch, hang, outcome]
  match: 'issued all_gather .* issued all_reduce'
---
name: async-save-shares-group-fixed
description: With a group each, the two threads may run in any order.
tags: [gallery, slow]
run: async_save_shares_group.py --fixed
preload: [torch._dynamo, torch.distributed.checkpoint]
faults:  # the save goes first on rank 0, and training on rank 1
  - {do: delay, rank: 0, at: all_reduce, duration: 2s}
  - {do: delay, rank: 1, at: all_gather, duration: 2s}
expect:
  ranks:
    all: {exit: 0, files: [ckpt/.metadata]}
