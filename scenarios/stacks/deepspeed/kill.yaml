name: deepspeed-kill
description: A rank dies between two saves. The next launch ends as a run without faults does.
tags: [deepspeed, slow]
run: train.py
env: {DS_ACCELERATOR: cpu}
time_limit: 5 min  # DeepSpeed compiles an extension in its first run
faults:
  - {do: kill, rank: 1, at: step, nth: 4}
expect:
  resumes: {max_lost: 2}
