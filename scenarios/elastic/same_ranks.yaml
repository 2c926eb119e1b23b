name: elastic-same-ranks
description: Two agents of equal size give each worker the same rank, with the fast path and without.
tags: [elastic, slow]
matrix: {identical: [0, 1]}
env: {TORCH_ELASTIC_WORKER_IDENTICAL: '${identical}'}
command:
  - torchrun --nnodes 2 --node-rank 0 --nproc-per-node 2
    --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
  - torchrun --nnodes 2 --node-rank 1 --nproc-per-node 2
    --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
expect:
  ranks:
    0: {output: 'worker 0 of agent 0, among 4'}
    1: {output: 'worker 1 of agent 0, among 4'}
    2: {output: 'worker 0 of agent 1, among 4'}
    3: {output: 'worker 1 of agent 1, among 4'}
