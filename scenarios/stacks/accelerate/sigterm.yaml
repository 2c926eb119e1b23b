name: accelerate-sigterm
description: accelerate has no handler, so SIGTERM ends a rank at once. Its peer follows, and the next launch resumes.
tags: [accelerate, slow]
run: train.py
preload: [torch._dynamo, accelerate]
env: {ACCELERATE_USE_CPU: 'true'}  # without it, each rank trains alone
faults:
  - {do: signal, rank: 1, at: step, nth: 3}
expect:
  ranks:
    victims: {exit: SIGTERM}
    survivors: {exit: 1, within: 10s}
then:
  - expect:
      agree: weights
      ranks:
        all: {exit: 0, output: resumed after step 2}
