name: elastic-exchange-gone
description: Two agents need six store calls to assign ranks, and none on the fast path.
tags: [elastic, slow]
command:
  - torchrun --nnodes 2 --node-rank 0 --nproc-per-node 1
    --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
  - torchrun --nnodes 2 --node-rank 1 --nproc-per-node 1
    --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
expect:
  # torchelastic/role_info/N and torchelastic/assigned_ranks/N
  store_ops: {key: &assignment '*torchelastic/*_*/[0-9]', by: launchers, min: 6, max: 6}
then:
  - env: {TORCH_ELASTIC_WORKER_IDENTICAL: 1}
    expect:
      store_ops: {key: *assignment, by: launchers, max: 0}
