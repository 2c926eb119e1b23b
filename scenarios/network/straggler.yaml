name: straggler-behind-a-slow-link
description: One rank's slow link holds every rank back, and changes no result.
tags: [network]
run: train.py
ranks: 3
faults:
  - {do: latency, rank: 2, by: 10ms, jitter: 5ms}
  - {do: throttle, rank: 2, rate: 10MB/s}
values: {total: 'total (\S+)'}
expect:
  same_as_baseline: [total]
