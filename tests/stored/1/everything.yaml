# Every key of format version 1. Each later version must read this file as it is.
version: 1
name: everything
description: Not meant to be run.
tags: [elastic, slow]
command:
  - torchrun --master-port ${port} ${here}/train.py
  - torchrun --master-port ${port} ${here}/train.py --name 'a b'
services: {db: 'server --bind 127.0.0.1:${port.db}'}
backend: gloo
store: external
comm_timeout: 250ms
time_limit: 1.5 min
env: {OUT: '${workdir}/out', LR: 0.10}
cwd: .
start_method: cold
preload: [torch._dynamo]
values: {loss: 'loss=(\S+)'}
faults:
  - {do: kill, rank: [0, 1], at: 'write:*.pt', bytes: 1KiB, nth: 2, id: a, target: tree, attempt: 1}
  - {do: exit, rank: 0, follows: a, later: 1s, code: 3, grace: 2s, cleanup: false}
  - {do: signal, launcher: 1, at: store.set, key: '*/rank', signal: SIGUSR1, target: db}
  - {do: raise, rank: all, at: 'call:torch.save', error: OSError, message: 'disk: full', times: always}
  - {do: hang, rank: 0, at: 'point:saved', gil: true}
  - {do: abort, rank: 0, at: recv, when: blocked, via: faultlab, scope: work, group: [0, 1]}
  - {do: latency, rank: 0, peers: [1, store], direction: in, by: 50ms, jitter: 5ms, duration: 2s}
  - {do: throttle, rank: 1, rate: 1MB/s}
expect:
  ranks:
    0: {exit: [0, SIGKILL], files: ['*.pt'], dump: 'dump_${rank}', within: 3s}
    survivors: {exit: nonzero, raises: RuntimeError, match: closed, output: '\bbye$'}
  unblocked_within: 1s
  abort_within: 2s
  cleanup: always
  leak_grace: 2s
  store_removed: true
  values: {loss: {min: 0, max: 0.5}, result: {equals: {a: [1, two]}}}
  agree: [loss]
  same_as_baseline: [weights]
  store_ops: {key: '*', by: launchers, min: 1, max: 9}
  ignore: [mismatch]
known_bug: {fails: [hang], match: blocked, link: 'https://example.org/1', strict: false}
then:
  - run: train.py:main
    ranks: 3
    faults: [{do: skip, rank: 2, at: barrier}]
repeat: 3
seed: 7
matrix: {unused: [1]}
