command: torchrun --nproc-per-node 2 train.py --steps 8
cwd: .
audit:
  resume: --resume ${checkpoint}
  saves: 2
  storage: nfs
  scheduler: slurm
  only: [resume, preempt]
  for: 10min
  strict: true
  jobs: 2
  accept:
    - {code: samples, reason: we shuffle anew after a restart}
    - {code: state-not-restored, match: scaler, reason: 'https://example.org/issues/17'}
