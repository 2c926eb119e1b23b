name: survivors-shrink-and-finish
description: A peer hangs. The survivors abort, form a smaller group and finish, with no restart.
tags: [abort]
run: shrink.py
ranks: 3
faults:
  - {do: hang, rank: 2, at: all_reduce, nth: 3}
expect:
  ranks:
    survivors: {exit: 0, output: finished with 2 ranks}
