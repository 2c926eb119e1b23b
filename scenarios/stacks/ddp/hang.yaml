name: ddp-hang
description: torchrun does not notice a hung rank. Its peer's timeout does, and that restarts the job.
tags: [ddp, slow]
command: torchrun --nproc-per-node 2 --max-restarts 1
  --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:${port} ${here}/train.py --timeout 4
env: {TORCH_DISABLE_SHARE_RDZV_TCP_STORE: 1}  # a fresh store for each attempt; see ../../elastic/restart_race.yaml
faults:
  - {do: hang, rank: 1, at: step, nth: 4}
expect:
  agree: weights
  ranks:
    all: {exit: 0, output: resumed after step 4}
