version: 1
name: stopped
run: /job/train.py
time_limit: 300s
faults: []
expect:
  same_as_baseline: []
  complete_on_success: true
  ignore: []
then: []
fixed_entropy: true
stop_after: {steps: 5, of_at_least: 12}
repeat: 1
seed: 1
