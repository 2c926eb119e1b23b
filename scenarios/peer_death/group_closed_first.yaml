name: peer-dies-and-all-notice
description: Survivors close the group before they save, so the error reaches every rank at once.
tags: [kill]
run: train.py --fixed
ranks: 4
faults:
  - {do: kill, rank: 1, at: all_reduce, nth: 3}
expect:
  unblocked_within: 1s
  ranks:
    survivors: {exit: 1, output: lost a peer}
