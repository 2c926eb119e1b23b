name: slurm-kill
description: faultlab starts the ranks as srun would. When one dies, the other leaves at once.
run: train.py
ranks: 2
env: {SLURM_PROCID: '${rank}', SLURM_LOCALID: '${rank}', SLURM_NTASKS: 2}
faults:
  - {do: kill, rank: 1, at: all_reduce, nth: 3}
expect:
  ranks:
    survivors: {exit: 1, within: 10s}
