name: elastic-agent-killed-in-exchange
description: An agent dies as ranks are assigned. The other gives up at its store's timeout, and starts no worker.
tags: [elastic, slow]
command:
  - torchrun --nnodes 2 --node-rank 0 --nproc-per-node 1 --rdzv-conf timeout=5
    --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
  - torchrun --nnodes 2 --node-rank 1 --nproc-per-node 1 --rdzv-conf timeout=5
    --master-addr 127.0.0.1 --master-port ${port} ${here}/hello.py
time_limit: 40s
faults:
  - do: kill
    launcher: 1
    at: call:torch.distributed.elastic.agent.server.api.SimpleElasticAgent._assign_worker_ranks
expect:
  store_ops: {key: '*assigned_ranks*', by: launchers, max: 0}
