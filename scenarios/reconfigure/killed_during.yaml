name: killed-during-reconfigure
description: A rank dies in a reconfigure. On each survivor it then succeeds, fails at once, or fails after five times its timeout.
tags: [reconfigure]
run: train.py
ranks: 3
clock: virtual
faults:
  - {do: kill, rank: 2, at: reconfigure, when: during}
expect:
  ranks:
    0: {exit: 0, output: finished as rank 1 of 2}
    1: {exit: 0, output: finished as rank 0 of 2}
