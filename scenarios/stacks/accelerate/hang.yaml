name: accelerate-hang
description: A rank hangs before its backward pass. Its peer gives up at the timeout that the program asked for.
tags: [accelerate, slow]
run: train.py --timeout 3
preload: [torch._dynamo, accelerate]
env: {ACCELERATE_USE_CPU: 'true'}  # without it, each rank trains alone
faults:
  - {do: hang, rank: 1, at: 'call:accelerate.Accelerator.backward', nth: 3}
expect:
  unblocked_within: 6s
  ranks:
    survivors: {exit: 1, match: Timed out}
