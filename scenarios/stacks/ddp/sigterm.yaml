name: ddp-sigterm
description: A scheduler preempts the node. torchrun takes its workers with it, and the requeued job resumes.
tags: [ddp, slow]
command: torchrun --nproc-per-node 2 --max-restarts 1
  --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:${port} ${here}/train.py
env: {TORCH_DISABLE_SHARE_RDZV_TCP_STORE: 1}  # a fresh store for each attempt; see ../../elastic/restart_race.yaml
faults:
  - {do: signal, rank: 1, at: step, nth: 4, target: launcher}
  - {do: delay, rank: 1, at: step, nth: 4, duration: 20s}  # a long step, or the job would be over first
expect:
  ranks:
    all: {exit: SIGTERM, within: 10s}
then:
  - expect:
      agree: weights
      ranks:
        all: {exit: 0, output: resumed after step}
