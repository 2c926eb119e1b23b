name: torchrun-restart-stale-keys
description: Restarted workers read the addresses of the dead ones. It is a race, and too slow to repeat.
tags: [gallery, slow]
command: torchrun --nproc-per-node 2 --max-restarts 1
  --master-addr 127.0.0.1 --master-port ${port} ${here}/torchrun_restart_stale_keys.py
time_limit: 2 min
faults:
  - {do: kill, rank: 1, at: all_reduce, nth: 2}
expect:
  ranks:
    all: {exit: 0}
comm_timeout: 6s
known_bug:
  fails: [outcome]
  match: 'the store held a stale address'
  link: https://github.com/pytorch/pytorch/issues/135712
  strict: false
---
name: torchrun-restart-stale-keys-fixed
description: With keys of its own, the second attempt finishes the job.
tags: [gallery, slow]
command: torchrun --nproc-per-node 2 --max-restarts 1
  --master-addr 127.0.0.1 --master-port ${port} ${here}/torchrun_restart_stale_keys.py --fixed
time_limit: 2 min
faults:
  - {do: kill, rank: 1, at: all_reduce, nth: 2}
expect:
  ranks:
    all: {exit: 0}
