name: mpiexec-kill
description: faultlab starts the ranks as mpiexec would. When one dies, the other leaves at once.
run: train.py
ranks: 2
env: {OMPI_COMM_WORLD_RANK: '${rank}', OMPI_COMM_WORLD_LOCAL_RANK: '${rank}', OMPI_COMM_WORLD_SIZE: 2}
faults:
  - {do: kill, rank: 1, at: all_reduce, nth: 3}
expect:
  ranks:
    survivors: {exit: 1, within: 10s}
