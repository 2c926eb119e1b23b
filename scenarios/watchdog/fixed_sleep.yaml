name: watchdog-with-fixed-sleep-exits-late
description: A fixed sleep saves the dump, but goes on long after it is whole.
tags: [watchdog]
run: train.py --sleep 4
faults:
  - {do: hang, rank: 1, at: all_reduce, nth: 3}
  - {do: delay, rank: 0, at: 'call:faultlab.c10d.recorder.write_dump', duration: 1s}
expect:
  ranks:
    0: {exit: 1, dump: trace_0, within: 3s}
known_bug: {fails: [outcome], link: 'https://github.com/pytorch/pytorch/pull/138828'}
