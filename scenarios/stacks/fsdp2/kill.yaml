name: fsdp2-kill
description: A rank dies with its shard half written. The next launch passes over that checkpoint, and ends with the right weights.
tags: [fsdp2, slow]
run: train.py
preload: [torch._dynamo, torch.distributed.checkpoint.state_dict, torch.distributed.fsdp]
faults:
  - {do: kill, rank: 1, at: 'write:checkpoints/3/*.distcp', bytes: 2KB}
expect:
  ranks:
    survivors: {exit: nonzero, within: 10s}
then:
  - expect:
      same_as_baseline: weights
      ranks:
        all: {exit: 0, output: resumed after step 2}
