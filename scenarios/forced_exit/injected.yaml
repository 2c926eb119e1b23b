name: injected-exit-cleans-up
description: "`do: exit` deletes groups and store first, even from inside an operation."
tags: [cleanup]
run: steps.py:train
store: file
faults:
  - {do: exit, rank: 1, at: all_reduce, nth: 2, code: 3}
expect:
  store_removed: true
  ranks:
    victims: {exit: 3}
    survivors: {raises: RuntimeError}
---
name: injected-exit-without-clean-up
tags: [cleanup]
run: steps.py:train
store: file
faults:
  - {do: exit, rank: 1, at: all_reduce, nth: 2, cleanup: false}
expect:
  store_removed: true
known_bug: {fails: [leak]}
