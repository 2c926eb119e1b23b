name: short-partition-is-survived
description: A partition that heals before the timeout costs time and nothing else.
tags: [network]
run: train.py
ranks: 3
comm_timeout: 20s
faults:
  - {do: partition, rank: 1, at: all_reduce, nth: 2, duration: 500ms}
values: {total: 'total (\S+)'}
expect:
  same_as_baseline: [total]
  ranks:
    all: {exit: 0}
