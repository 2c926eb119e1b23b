name: stalled-peer-blocks-for-half-an-hour
description: However a peer stalls, the survivor would wait 30 minutes. The hang is reported at once.
tags: [hang]
matrix:
  stall: [hang, freeze]
run: stages.py
faults:
  - {do: '${stall}', rank: 1, at: all_reduce, nth: 2}
known_bug: {fails: [hang]}
---
name: stalled-peer-times-out
tags: [hang]
matrix:
  stall: [hang, freeze]
run: stages.py --fixed
faults:
  - {do: '${stall}', rank: 1, at: all_reduce, nth: 2}
expect:
  unblocked_within: 5s
  ranks:
    survivors: {raises: RuntimeError, match: Timed out}
