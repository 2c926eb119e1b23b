name: checkpoint-mixes-steps
description: >
  A distributed checkpoint that is saved over an older one keeps the old .metadata until the end. If a rank dies before
  it writes its shard, the folder still loads without complaint, as a mixture of two steps.
tags: [fsdp2, slow]
run: one_folder.py
preload: [torch._dynamo, torch.distributed.checkpoint, torch.distributed.tensor]
faults:
  - {do: kill, rank: 1, at: 'write:checkpoint/*.distcp', nth: 2}
then:
  - values: {step: 'loaded step (\d+)'}
    expect: {agree: step}
known_bug: {fails: [values], match: ranks disagree}
