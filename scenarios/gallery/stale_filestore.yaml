name: stale-filestore
description: The launch after a crash reads the addresses of the dead ranks.
tags: [gallery, slow]
run: stale_filestore.py
ranks: 3
env: {JOB_ID: 1}
faults:
  - {do: kill, rank: 0, at: all_reduce, nth: 2}
expect:
  ranks:
    survivors: {exit: nonzero}
then:
  - env: {JOB_ID: 2}
    faults:  # its peers look rank 2 up before it has replaced its old address
      - {do: delay, rank: 2, at: init, duration: 500ms}
    comm_timeout: 1s
repeat: 5  # with a lucky order of ports, nobody dials the old address
known_bug:
  fails: [outcome]
  match: 'the store held a stale address'
  link: https://github.com/pytorch/pytorch/issues/13865
---
name: stale-filestore-fixed
description: Each launch has a file of its own.
tags: [gallery]
run: stale_filestore.py --fixed
ranks: 3
env: {JOB_ID: 1}
faults:
  - {do: kill, rank: 0, at: all_reduce, nth: 2}
expect:
  ranks:
    survivors: {exit: nonzero}
then:
  - env: {JOB_ID: 2}
    faults:  # its peers look rank 2 up before it has replaced its old address
      - {do: delay, rank: 2, at: init, duration: 500ms}
