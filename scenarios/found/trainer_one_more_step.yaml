name: trainer-one-more-step
description: Launched again after it has finished, Trainer takes a step beyond max_steps.
tags: [trainer, slow]
run: ../stacks/trainer/train.py
time_limit: 3 min
then:
  - expect: {complete_on_success: true}
known_bug: {fails: [completion], match: 1 more step}
