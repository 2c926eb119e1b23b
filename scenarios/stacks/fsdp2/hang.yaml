name: fsdp2-hang
description: A rank hangs before FSDP's reduce-scatter. Its peer gives up at the group's timeout.
tags: [fsdp2, slow]
run: train.py --timeout 3
preload: [torch._dynamo, torch.distributed.checkpoint.state_dict, torch.distributed.fsdp]
faults:
  - {do: hang, rank: 1, at: reduce_scatter, nth: 3}
expect:
  unblocked_within: 6s
  ranks:
    survivors: {exit: 1, match: Timed out}
