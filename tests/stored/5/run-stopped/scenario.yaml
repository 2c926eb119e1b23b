version: 1
name: stopped
run: /job/train.py
time_limit: 300s
faults:
  - {do: io_error, rank: 0, at: 'write:next.pt', nth: 2}
  - {do: kill, rank: 0, at: step, nth: 6}
expect:
  resumes: true
fixed_entropy: true
stop_after: {steps: 5, of_at_least: 12}
repeat: 1
seed: 1
