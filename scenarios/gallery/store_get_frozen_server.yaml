name: store-get-frozen-server
description: A read with a 2 s timeout never ends, as the store's host is frozen.
tags: [gallery, slow]
run: store_get_frozen_server.py
faults:
  - {do: freeze, rank: 0, at: store.set, key: '*learning_rate'}
time_limit: 8s
known_bug:
  fails: [hang]
  match: 'rank 0 was frozen .* blocked in store.get'
---
name: store-get-frozen-server-fixed
description: A timer ends the rank that is stuck in the read.
tags: [gallery, slow]
run: store_get_frozen_server.py --fixed
faults:
  - {do: freeze, rank: 0, at: store.set, key: '*learning_rate'}
expect:
  ranks:
    1: {exit: 70, within: 8s}
  ignore: [cleanup]  # the stuck read holds the store
