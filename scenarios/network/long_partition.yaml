name: long-partition-is-noticed
description: Nothing tells a rank of a partition but its own timeout.
tags: [network]
run: train.py
ranks: 3
comm_timeout: 2s
faults:
  - {do: partition, rank: 1, at: all_reduce, nth: 2}
expect:
  unblocked_within: 4s
  ranks:
    all: {exit: 1, output: lost the others in step 1}
    1: {output: 'lost the others in step 1: .*Timed out'}
