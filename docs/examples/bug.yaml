name: peer-dies-mid-step
run: ../../scenarios/peer_death/train.py
ranks: 4
faults:
  - {do: kill, rank: 1, at: all_reduce, nth: 3}
expect:
  unblocked_within: 1s
