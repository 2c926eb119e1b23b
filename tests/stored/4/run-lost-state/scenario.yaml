version: 1
name: lost
run: /job/train.py
faults:
  - {do: kill, rank: 1, at: step, nth: 3}
expect:
  resumes: true
repeat: 1
seed: 1
