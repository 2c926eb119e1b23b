version: 1
name: train
command: torchrun --nproc-per-node 2 train.py
time_limit: 1200s
cwd: /job
faults: []
expect:
  same_as_baseline: []
  complete_on_success: true
  replicas_agree: false
  finite: false
  ignore: [abort, cleanup, outcome]
then: []
copy_cwd: true
sandbox: true
clock: virtual
fixed_entropy: true
repeat: 1
seed: 1
