name: stock-abort-frees-nobody
description: On gloo, a group's own abort() does nothing. This scenario fails once torch fixes that.
tags: [abort]
run: reduce.py
comm_timeout: 3s
faults:
  - {do: hang, rank: 1, at: all_reduce}
  - {do: abort, via: torch, rank: 0, at: all_reduce, when: blocked}
known_bug: {fails: [abort]}
