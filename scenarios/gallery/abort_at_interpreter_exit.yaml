name: abort-at-interpreter-exit
description: The group's threads are still running when Python shuts down.
tags: [gallery]
run: abort_at_interpreter_exit.py
expect: {cleanup: always}
known_bug:
  fails: [cleanup, outcome]
  match: 'ended with a process group .* still alive'
  link: https://github.com/pytorch/pytorch/issues/190489
---
name: abort-at-interpreter-exit-fixed
description: The job destroys its group before it ends.
tags: [gallery]
run: abort_at_interpreter_exit.py --fixed
expect: {cleanup: always}
