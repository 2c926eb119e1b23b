name: one-way-partition
description: Rank 1 hears the others but is not heard. All of them fail in the same step.
tags: [network]
run: train.py
ranks: 3
comm_timeout: 2s
faults:
  - {do: partition, rank: 1, at: all_reduce, nth: 2, direction: out}
expect:
  unblocked_within: 4s
  ranks:
    all: {exit: 1, output: lost the others in step 1}
