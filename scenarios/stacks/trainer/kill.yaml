name: trainer-kill
description: A rank dies between two saves. The next launch ends as a run without faults does.
tags: [trainer, slow]
run: train.py
time_limit: 3 min
faults:
  - {do: kill, rank: 1, at: step, nth: 4}
expect:
  resumes: {max_lost: 2}
