name: torchrun-orphans
description: The workers train on after their agent is killed.
tags: [gallery, slow]
command: torchrun --nproc-per-node 2 --max-restarts 0
  --master-addr 127.0.0.1 --master-port ${port} ${here}/torchrun_orphans.py
time_limit: 2 min
faults:
  - {do: kill, target: launcher, rank: 0, at: all_reduce, nth: 3}
expect:
  leak_grace: 3s
known_bug:
  fails: [leak]
  match: 'ranks 0, 1 outlived launcher 0'
  link: https://github.com/pytorch/pytorch/issues/49305
---
name: torchrun-orphans-fixed
description: The workers die with their agent.
tags: [gallery, slow]
command: torchrun --nproc-per-node 2 --max-restarts 0
  --master-addr 127.0.0.1 --master-port ${port} ${here}/torchrun_orphans.py --fixed
time_limit: 2 min
faults:
  - {do: kill, target: launcher, rank: 0, at: all_reduce, nth: 3}
expect:
  leak_grace: 3s
