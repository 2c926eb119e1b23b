version: 1
name: sample
run: /project/train.py
ranks: 3
values:
  step: 'step=(\d+)'
faults:
  - {do: partition, rank: 1, at: all_reduce, duration: 100ms}
  - {do: hang, rank: 1, at: all_reduce, nth: 3}
expect:
  store_ops: {min: 1000}
repeat: 1
seed: 2
