name: trainer-half-written-checkpoint
description: get_last_checkpoint picks the newest folder, whole or not. After a kill inside a save, no relaunch can start.
tags: [trainer, slow]
run: ../stacks/trainer/train.py
time_limit: 3 min
faults:
  - {do: kill, rank: 0, at: 'write:out/checkpoint-4/config.json'}
expect:
  resumes: true
known_bug: {fails: [resume], match: valid checkpoint}
