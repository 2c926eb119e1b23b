name: ddp-torn-save-renamed
description: With write-then-rename, the same kill costs one step.
tags: [ddp]
run: train.py
preload: torch._dynamo
faults:
  - {do: kill, rank: 0, at: 'write:checkpoint.pt*', nth: 3, bytes: 1KB}
then:
  - expect:
      same_as_baseline: weights
      ranks:
        all: {exit: 0, output: resumed after step 2}
