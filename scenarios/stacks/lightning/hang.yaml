name: lightning-hang
description: Lightning starts the ranks itself, and one hangs. Its peer gives up at the group's timeout.
tags: [lightning, slow]
command: python ${here}/train.py --timeout 10
faults:
  - {do: hang, rank: 1, at: step, nth: 3}
expect:
  ranks:
    survivors: {exit: 1, match: Timed out}
