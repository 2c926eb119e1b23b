name: elastic-unequal-agents
description: >
  The fast path takes every agent to be as large as this one, and nothing checks that. Agents of 1 and 2 workers
  start ranks 0 of 2, 2 of 4 and 3 of 4.
tags: [elastic, slow]
env: {TORCH_ELASTIC_WORKER_IDENTICAL: 1, TIMEOUT_S: 3}
command:
  - torchrun --nnodes 2 --node-rank 0 --nproc-per-node 1
    --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
  - torchrun --nnodes 2 --node-rank 1 --nproc-per-node 2
    --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
time_limit: 40s
known_bug: {fails: [mismatch, outcome], match: world size}
