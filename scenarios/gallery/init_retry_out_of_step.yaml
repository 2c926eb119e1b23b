name: init-retry-out-of-step
description: A rank that retries its init never meets the peer that did not have to.
tags: [gallery, slow]
run: init_retry_out_of_step.py
store: external
faults:
  - {do: raise, error: torch.distributed.DistNetworkError, rank: 0, at: store.set}
expect:
  ranks:
    all: {exit: 0}
known_bug:
  fails: [outcome]
  match: 'wait timeout .*keys: \S*/1/'
  link: https://github.com/pytorch/pytorch/issues/46561
---
name: init-retry-out-of-step-fixed
description: The retry uses the same group name, and connects.
tags: [gallery]
run: init_retry_out_of_step.py --fixed
store: external
faults:
  - {do: raise, error: torch.distributed.DistNetworkError, rank: 0, at: store.set}
expect:
  ranks:
    all: {exit: 0}
