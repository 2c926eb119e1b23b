name: killed-before-reconfigure
description: A rank dies before a reconfigure. The others wait for its address in the store until the reconfigure's timeout.
tags: [reconfigure]
run: train.py
ranks: 3
clock: virtual
faults:
  - {do: kill, rank: 2, at: reconfigure, when: before}
expect:
  ranks:
    0: {exit: 0, output: finished as rank 1 of 2}
    1: {exit: 0, output: finished as rank 0 of 2}
