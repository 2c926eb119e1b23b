name: barrier-on-one-rank
description: Rank 0 waits in a barrier while rank 1 goes on training.
tags: [gallery]
run: barrier_on_one_rank.py
expect:
  ranks:
    all: {exit: 0, files: [best.pt]}
known_bug:
  fails: [mismatch, hang]
  match: 'rank 0 issued barrier .* rank 1 issued all_reduce'
  link: https://github.com/Lightning-AI/pytorch-lightning/issues/19045
---
name: barrier-on-one-rank-fixed
description: Every rank enters the barrier.
tags: [gallery]
run: barrier_on_one_rank.py --fixed
expect:
  ranks:
    all: {exit: 0, files: [best.pt]}
