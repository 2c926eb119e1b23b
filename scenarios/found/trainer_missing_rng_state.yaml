name: trainer-missing-rng-state
description: If one rank dies before it has saved its random state, Trainer resumes without it, and ends with other weights.
tags: [trainer, slow]
run: ../stacks/trainer/train.py
time_limit: 3 min
faults:
  - {do: kill, rank: 1, at: 'write:out/checkpoint-4/rng_state_1.pth'}
expect:
  resumes: true
known_bug: {fails: [resume], match: lacks rng_state_1.pth; the relaunch resumed}
