name: killed-after-reconfigure
description: A rank dies after a reconfigure. The next collective fails at once, and the survivors reconfigure again.
tags: [reconfigure]
run: train.py
ranks: 3
clock: virtual
faults:
  - {do: kill, rank: 2, at: reconfigure, when: after}
expect:
  unblocked_within: 5s
  ranks:
    0: {exit: 0, output: finished as rank 1 of 2}
    1: {exit: 0, output: finished as rank 0 of 2}
