version: 1
name: torn
run: /job/train.py overwrites
faults: []
expect:
  same_as_baseline: []
  complete_on_success: true
  ignore: []
then: []
clock: virtual
repeat: 1
seed: 1
