name: fsdp2-sigterm
description: SIGTERM ends rank 0 just before it commits a checkpoint. The next launch resumes from the one before.
tags: [fsdp2, slow]
run: train.py
preload: [torch._dynamo, torch.distributed.checkpoint.state_dict, torch.distributed.fsdp]
faults:
  - {do: signal, rank: 0, at: 'write:checkpoints/3/.metadata*'}
expect:
  ranks:
    victims: {exit: SIGTERM}
    survivors: {exit: nonzero, within: 10s}
then:
  - expect:
      ranks:
        all: {exit: 0, output: resumed after step 2}
