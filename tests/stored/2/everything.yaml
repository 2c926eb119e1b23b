# The keys that the second release added to format version 1. Each later one must read this file as it is.
version: 1
name: additions
description: Not meant to be run.
command: torchrun --nproc-per-node 2 train.py
cwd: .
copy_cwd: true
copy_exclude: [out, 'step-*.pt']
clock: virtual
gpus: simulated
start_method: warm
faults:
  - {do: io_error, rank: 0, at: 'write:*.safetensors', bytes: 1KB, errno: EIO}
  - {do: preempt, rank: all, at: batch, nth: 3, grace: 10s}
  - {do: hold, rank: 1, at: 'rename:out/*', duration: 1s}
  - {do: corrupt, rank: 1, at: forward, value: bitflip}
  - {do: kill, rank: 1, at: 'read:*.pt', target: children}
  - {do: hold, rank: 0, at: 'remove:*'}
  - {do: hold, rank: 0, at: 'mkdir:*'}
  - {do: hold, rank: 0, at: file}
expect:
  command_exit: [0, nonzero]
  resumes: {args: --resume last, env: {RESUMED: 1}, max_lost: 4}
  complete_on_success: true
  replicas_agree: true
  finite: true
