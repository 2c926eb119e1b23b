name: handler-breaks-on-a-timeout
description: The timeout is gloo's own error, raised at once instead of after 30 minutes.
tags: [timeouts]
run: handler.py
faults:
  - {do: timeout, rank: 0, at: all_reduce, nth: 2}
known_bug: {fails: [outcome], match: AttributeError}
---
name: handler-reports-a-timeout
tags: [timeouts]
run: handler.py --fixed
faults:
  - {do: timeout, rank: 0, at: all_reduce, nth: 2}
expect:
  ranks:
    0: {exit: 1, output: 'step 1 failed: .*Timed out'}
    1: {exit: 1}
