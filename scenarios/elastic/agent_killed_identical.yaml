name: elastic-agent-killed-on-fast-path
description: With no exchange, the other agent starts its worker regardless. The death surfaces in that worker's init.
tags: [elastic, slow]
env: {TORCH_ELASTIC_WORKER_IDENTICAL: 1, TIMEOUT_S: 2}
command:
  - torchrun --nnodes 2 --node-rank 0 --nproc-per-node 1
    --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
  - torchrun --nnodes 2 --node-rank 1 --nproc-per-node 1
    --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
time_limit: 40s
faults:
  - do: kill
    launcher: 1
    at: call:torch.distributed.elastic.agent.server.api.SimpleElasticAgent._assign_worker_ranks
expect:
  ranks:
    0: {exit: 1, raises: RuntimeError, output: init_process_group}
