name: mismatched-dtype
description: An int32 is added to a float32, and nothing complains.
tags: [gallery]
run: mismatched_dtype.py
known_bug:
  fails: [mismatch]
  match: 'dtype int32 .* dtype float32'
  link: https://github.com/pytorch/pytorch/issues/150248
---
name: mismatched-dtype-fixed
description: With one type, the sum is right.
tags: [gallery]
run: mismatched_dtype.py --fixed
values: {total: 'total: (\S+)'}
expect:
  values:
    total: {equals: 6}
