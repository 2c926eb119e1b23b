name: stale-filestore
description: The launch after a crash reads the addresses of the dead ranks.
tags: [gallery, slow]
run: stale_filestore.py
ranks: 4
env: {JOB_ID: 1}
faults:
  - {do: kill, rank: 0, at: all_reduce, nth: 2}
expect:
  ranks:
    survivors: {exit: nonzero}
then:
  - env: {JOB_ID: 2}
    faults:  # ranks 0 and 1 look ranks 2 and 3 up before those have replaced their old addresses
      - {do: delay, rank: [2, 3], at: init, duration: 1.5s}
    time_limit: 20s
repeat: 3  # with a lucky order of ports, nobody dials an old address
known_bug:
  fails: [outcome, hang]
  match: 'the store held a stale address|blocked in .*init #1'
  link: https://github.com/pytorch/pytorch/issues/13865
---
name: stale-filestore-fixed
description: Each launch has a file of its own.
tags: [gallery, slow]
run: stale_filestore.py --fixed
ranks: 4
env: {JOB_ID: 1}
faults:
  - {do: kill, rank: 0, at: all_reduce, nth: 2}
expect:
  ranks:
    survivors: {exit: nonzero}
then:
  - env: {JOB_ID: 2}
    faults:  # ranks 0 and 1 look ranks 2 and 3 up before those have replaced their old addresses
      - {do: delay, rank: [2, 3], at: init, duration: 1.5s}
