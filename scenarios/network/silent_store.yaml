name: store-goes-silent-during-init
description: A TCPStore's client waits for an answer without a limit, so init outlasts its timeout.
tags: [network, store]
run: train.py
store: external
comm_timeout: 1s
time_limit: 4s
faults:
  - {do: partition, rank: 1, at: store.wait, peers: store}
known_bug: {fails: [hang], match: rank 1 was cut off}
