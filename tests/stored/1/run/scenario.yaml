version: 1
name: sample
run: /project/train.py
values:
  step: 'step=(\d+)'
faults:
  - {do: partition, rank: 1, at: all_reduce, duration: 100ms}
  - {do: kill, rank: 1, at: all_reduce, nth: 3}
expect:
  ranks:
    survivors: {exit: 0}
then:
  - faults:
      - {do: hang, rank: 1, at: all_reduce, nth: 2}
repeat: 1
seed: 1
