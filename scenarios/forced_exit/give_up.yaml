name: forced-exit-leaves-the-store-file
description: A rank that exits by force, with its process group alive, leaves the FileStore's file behind.
tags: [cleanup]
run: give_up.py
store: file
expect:
  store_removed: true
  ranks:
    all: {exit: 75}
known_bug:
  fails: [cleanup, leak]
  link: https://github.com/pytorch/pytorch/pull/42149
---
name: deleting-the-group-first-removes-it
tags: [cleanup]
run: give_up.py --fixed
store: file
expect:
  store_removed: true
  ranks:
    all: {exit: 75}
