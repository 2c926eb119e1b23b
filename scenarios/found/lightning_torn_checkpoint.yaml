name: lightning-torn-checkpoint
description: >
  Lightning's atomic save writes to the temporary folder and moves the file. From another file system, that move is
  a copy over the last checkpoint, so a kill during it leaves none.
tags: [lightning, slow]
run: ../stacks/lightning/train.py
preload: [torch._dynamo, lightning]
env: {TMPDIR: '${workdir}'}
faults:
  # What rename says between file systems, so that the scenario needs no second one.
  - {do: raise, rank: 0, at: 'call:os.rename', nth: 2, error: OSError, message: Invalid cross-device link}
  - {do: kill, rank: 0, at: 'write:checkpoints/latest.ckpt', when: after}
then:
  - expect:
      ranks:
        all: {exit: 0}
known_bug: {fails: [outcome], match: EOFError}
