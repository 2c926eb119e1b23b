# What the fifth release added to format version 1. Each later one must read this file as it is.
version: 1
name: additions
description: Not meant to be run.
run: train.py
fixed_entropy: true
stop_after: ${stop}
expect:
  resumes: {args: '--resume ${checkpoint} --first-step ${step}'}
matrix:
  stop:
    - {steps: 151, of_at_least: 484}
    - {iterations: 7}
    - {saves: 3, unless_short: true}
