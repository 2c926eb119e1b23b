name: deepspeed-ignores-timeout
description: The engine trains on groups of its own, which do not get the timeout of init_distributed. A hung rank blocks the job for 30 minutes.
tags: [deepspeed, slow]
run: ../stacks/deepspeed/train.py
env: {DS_ACCELERATOR: cpu}
time_limit: 10 min
clock: virtual
faults:
  - {do: hang, rank: 1, at: step, nth: 3}
known_bug: {fails: [hang], match: 30 min}
