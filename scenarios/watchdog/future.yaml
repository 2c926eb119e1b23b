name: watchdog-waits-for-the-dump
description: Waiting on the dump's future saves a slow dump and exits on time. The stuck rank dumps too.
tags: [watchdog]
run: train.py
faults:
  - {do: hang, rank: 1, at: all_reduce, nth: 3}
  - {do: delay, rank: 0, at: 'call:faultlab.c10d.recorder.write_dump', duration: 1s}
expect:
  ranks:
    0: {exit: 1, dump: trace_0, within: 3s, output: 'waited 1\.\d+ s for the dump'}
    1: {dump: trace_1}
