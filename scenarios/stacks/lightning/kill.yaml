name: lightning-kill
description: A rank dies in the second epoch. The next launch resumes, and ends with the weights of a run without faults.
tags: [lightning, slow]
run: train.py
preload: [torch._dynamo, lightning]
faults:
  - {do: kill, rank: 1, at: step, nth: 3}
expect:
  ranks:
    survivors: {exit: 1, within: 10s}
then:
  - expect:
      same_as_baseline: weights
      ranks:
        all: {exit: 0}
        0: {output: Restored all states}
