# rank 0 was killed in write:state.pt #3 at train.py:27, and left state.pt incomplete; in the relaunch, ranks 0, 1 raised RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory at train.py:16
# Reproducer: 2 of 2 runs failed: 100% (95% interval: 34% to 100%); it also failed from a cold start
# Paths start at the nearest folder with `root_marker`, so this file may move in the project.
version: 1
name: train
root_marker: train.py
command: torchrun --nproc-per-node 2 train.py
time_limit: 1200s
cwd: '.'
faults:
  - {do: kill, rank: 0, at: 'write:state.pt', nth: 3, bytes: 1848}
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
seed: 1
