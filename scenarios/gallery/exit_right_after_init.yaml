name: exit-right-after-init
description: Rank 0 closes the store while its peer is still connecting.
tags: [gallery, slow]
run: exit_right_after_init.py
faults:
  - {do: delay, rank: 1, at: store.get, duration: 500ms}
repeat: 12  # rank 0 is the one that dials in half of the runs
known_bug:
  fails: [outcome]
  match: 'rank 1 raised DistNetworkError'
  link: https://github.com/pytorch/pytorch/issues/61396
---
name: exit-right-after-init-fixed
description: A barrier keeps rank 0 until its peer has connected.
tags: [gallery, slow]
run: exit_right_after_init.py --fixed
faults:
  - {do: delay, rank: 1, at: store.get, duration: 500ms}
repeat: 4
