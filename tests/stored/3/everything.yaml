# What the third release added to format version 1. Each later one must read this file as it is.
version: 1
name: additions
description: Not meant to be run.
command: torchrun --nproc-per-node 2 train.py --api-key=${env.API_KEY}
env: {HF_TOKEN: '${env.HF_TOKEN}'}
cwd: .
copy_exclude: out
sandbox:
  write: [/data/logs, shared]
  network: [db.example, 'localhost:5432', '[::1]:80', all]
