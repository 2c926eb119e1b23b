name: ddp-kill
description: torchrun restarts the job, which resumes and ends with the weights of a run without faults.
tags: [ddp, slow]
command: torchrun --nproc-per-node 2 --max-restarts 1
  --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:${port} ${here}/train.py
env: {TORCH_DISABLE_SHARE_RDZV_TCP_STORE: 1}  # a fresh store for each attempt; see ../../elastic/restart_race.yaml
faults:
  - {do: kill, rank: 1, at: step, nth: 4}
expect:
  same_as_baseline: weights
  ranks:
    all: {exit: 0, output: resumed after step}
