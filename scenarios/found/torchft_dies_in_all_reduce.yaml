name: torchft-dies-in-all-reduce
description: >
  One replica group dies after the step's quorum, before its all_reduce. torchft catches the other's error, but then
  its DDP hook asserts on a future that only success sets. So the healthy group dies too.
tags: [torchft, slow]
services:
  lighthouse: torchft_lighthouse --bind 127.0.0.1:${port.lighthouse} --min_replicas 1
    --heartbeat_timeout_ms 1000 --join_timeout_ms 1000
env: {TORCHFT_LIGHTHOUSE: 'http://127.0.0.1:${port.lighthouse}'}
command:
  - torchrun --master-addr 127.0.0.1 --master-port ${port.a} ${here}/../stacks/torchft/train.py 0
  - torchrun --master-addr 127.0.0.1 --master-port ${port.b} ${here}/../stacks/torchft/train.py 1
faults:
  - {do: kill, launcher: 1, rank: 0, at: all_reduce, nth: 2}
expect:
  ranks:
    survivors: {exit: 0}
known_bug: {fails: [outcome], match: AssertionError}
