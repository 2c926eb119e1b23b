name: peer-dies-and-one-rank-stays-blocked
description: The dead rank's neighbours keep the group open while they save.
tags: [kill]
run: train.py
ranks: 4
faults:
  - {do: kill, rank: 1, at: all_reduce, nth: 3}
expect:
  unblocked_within: 1s
known_bug: {fails: [unblock]}
