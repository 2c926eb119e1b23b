name: watchdog-without-wait-loses-the-dump
description: A watchdog that exits without waiting loses a slow dump.
tags: [watchdog]
run: train.py --dump-wait 0
faults:
  - {do: hang, rank: 1, at: all_reduce, nth: 3}
  - {do: delay, rank: 0, at: 'call:faultlab.c10d.recorder.write_dump', duration: 10s}
  # Without this hold, the process could be gone before the dump's thread has begun its delay.
  - {do: hold, rank: 0, at: 'call:faultlab.recovery.watchdog.forced_exit', duration: 1s}
expect:
  ranks:
    0: {exit: 1, dump: trace_0}
known_bug: {fails: [dump], link: 'https://github.com/pytorch/pytorch/pull/138828'}
