name: lightning-sigterm
description: >
  SIGTERM reaches one rank. Lightning's handler issues a broadcast that the other rank never matches,
  so both block until the group's timeout, which is 30 minutes by default.
tags: [lightning, slow]
run: train.py --timeout 3
preload: [torch._dynamo, lightning]
faults:
  - {do: signal, rank: 1, at: step, nth: 3}
known_bug: {fails: [mismatch], match: broadcast}
