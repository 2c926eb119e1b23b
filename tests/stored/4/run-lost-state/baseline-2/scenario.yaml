version: 1
name: lost
run: /job/train.py
faults: []
expect:
  same_as_baseline: []
  complete_on_success: true
  ignore: []
then: []
repeat: 1
seed: 1
