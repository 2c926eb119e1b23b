name: lightning-silent-save
description: Lightning swallows a PermissionError from saving a checkpoint. The job exits 0, with no checkpoint and no warning.
tags: [lightning, slow]
run: ../stacks/lightning/train.py
preload: [torch._dynamo, lightning]
faults:
  - {do: raise, rank: 0, at: 'call:shutil.move', times: always, error: PermissionError}
expect:
  ranks:
    0: {exit: nonzero}
known_bug: {fails: [outcome], match: rank 0 exited 0}
