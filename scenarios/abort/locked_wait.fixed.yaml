name: abort-interrupts-wait
description: wait lets go of the lock before it blocks, so abort interrupts it.
tags: [abort]
run: locked_wait.py --fixed
faults:
  - {do: hang, rank: 1, at: send}
  - {do: abort, via: torch, rank: 0, at: recv, when: blocked}
expect:
  ranks:
    0: {exit: 0, output: interrupted}
