name: subgroup-drops-timeout
description: A job with a 4 s timeout would wait for 30 minutes in its subgroup.
tags: [gallery]
run: subgroup_drops_timeout.py
faults:
  - {do: hang, rank: 1, at: all_reduce}
expect:
  unblocked_within: 15s
  ranks:
    survivors: {exit: nonzero}
known_bug:
  fails: [unblock, hang]
  match: 'its timeout: 30 min'
  link: https://github.com/NVIDIA/Megatron-LM/issues/723
---
name: subgroup-drops-timeout-fixed
description: The subgroup times out as the job does.
tags: [gallery, slow]
run: subgroup_drops_timeout.py --fixed
faults:
  - {do: hang, rank: 1, at: all_reduce}
expect:
  unblocked_within: 15s
  ranks:
    survivors: {exit: nonzero}
