name: ddp-torn-save
description: A kill in the middle of torch.save ruins the only checkpoint, and the next launch cannot start.
tags: [ddp]
run: train.py --in-place
preload: torch._dynamo
faults:
  - {do: kill, rank: 0, at: 'write:checkpoint.pt*', nth: 3, bytes: 1KB}
then:
  - expect:
      ranks:
        all: {exit: 0, output: resumed after step 2}
known_bug: {fails: [outcome], match: zip archive}
