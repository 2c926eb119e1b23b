name: cut-in-mid-payload-then-abort
description: A link goes silent with a tensor half sent. An abort frees both ranks long before the timeout.
tags: [network, abort]
run: train.py
faults:
  - {id: cut, do: partition, rank: 1, at: all_reduce, nth: 2, bytes: 100KB}
  - {do: abort, via: faultlab, rank: all, follows: cut, later: 300ms}
expect:
  ranks:
    all: {exit: 1, output: 'lost the others in step 1: .*aborted by faultlab.recovery'}
