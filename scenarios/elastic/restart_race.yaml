name: torchrun-restart-race
description: >
  torchrun keeps its store across a restart, so a new worker can read the address that its dead peer left there.
  It is a race, and some runs recover. ../stacks/ddp/kill.yaml shows the options that avoid it.
tags: [elastic, slow]
env: {TIMEOUT_S: 3}
command: torchrun --nproc-per-node 2 --max-restarts 1
  --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
faults:
  - {do: kill, rank: 1, at: all_reduce, nth: 2}
expect:
  ranks:
    all: {exit: 0}
known_bug: {fails: [outcome], match: stale address, strict: false}
