name: watchdog-gives-up-on-a-hung-dump
description: A dump that hangs delays the exit by dump_wait, and no longer.
tags: [watchdog]
run: train.py --dump-wait 1
faults:
  - {do: hang, rank: 1, at: all_reduce, nth: 3}
  - {do: hang, rank: 0, at: 'call:faultlab.c10d.recorder.write_dump'}
expect:
  ranks:
    0: {exit: 1, within: 3s, output: gave up}
