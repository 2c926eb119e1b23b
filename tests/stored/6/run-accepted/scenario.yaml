version: 1
name: train
command: torchrun --nproc-per-node 2 train.py
time_limit: 1200s
cwd: /job
faults:
  - {do: kill, rank: 0, at: 'write:state.pt.*', nth: 3, bytes: 1848}
expect:
  resumes: {accept: [{code: state-not-restored, match: optimizer, reason: we warm up anew}]}
  complete_on_success: false
  replicas_agree: false
  finite: false
  ignore: [abort, cleanup, outcome]
copy_cwd: true
sandbox: true
clock: virtual
fixed_entropy: true
repeat: 1
seed: 1
