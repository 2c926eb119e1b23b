name: torchft-sigterm
description: SIGTERM ends one replica group. The other finishes the training alone.
tags: [torchft, slow]
services:
  lighthouse: torchft_lighthouse --bind 127.0.0.1:${port.lighthouse} --min_replicas 1
    --heartbeat_timeout_ms 1000 --join_timeout_ms 1000
env: {TORCHFT_LIGHTHOUSE: 'http://127.0.0.1:${port.lighthouse}'}
command:
  - torchrun --master-addr 127.0.0.1 --master-port ${port.a} ${here}/train.py 0
  - torchrun --master-addr 127.0.0.1 --master-port ${port.b} ${here}/train.py 1
values: {steps: 'finished (\d+) steps, with 1 of 2'}
faults:
  - {do: signal, launcher: 1, rank: 0, at: step, nth: 3}
expect:
  values: {steps: {equals: 6}}
  ranks:
    survivors: {exit: 0}
