name: accelerate-kill
description: Rank 0 dies inside save_state, between the model and the optimizer. The next launch ends with the right weights.
tags: [accelerate, slow]
run: train.py
preload: [torch._dynamo, accelerate]
env: {ACCELERATE_USE_CPU: 'true'}  # without it, each rank trains alone
faults:
  - {do: kill, rank: 0, at: 'write:*/optimizer.bin', nth: 3}
expect:
  ranks:
    survivors: {exit: 1, within: 10s}
then:
  - expect:
      same_as_baseline: weights
      ranks:
        all: {exit: 0, output: resumed after step 2}
