version: 1
name: torn
run: /job/train.py overwrites
faults:
  - {do: hold, rank: 1, at: barrier}
  - {do: kill, rank: 0, at: 'write:out/*', nth: 2, bytes: 100}
expect:
  resumes: {max_lost: 10}
  finite: true
clock: virtual
repeat: 1
seed: 1
