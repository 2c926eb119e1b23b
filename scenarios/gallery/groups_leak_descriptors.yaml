name: groups-leak-descriptors
description: Ten groups that are dropped, but not destroyed, keep their descriptors.
tags: [gallery]
run: groups_leak_descriptors.py
values: {descriptors_gained: 'descriptors gained: (-?\d+)'}
expect:
  values:
    descriptors_gained: {max: 15}
known_bug:
  fails: [values]
  match: 'descriptors_gained'
  link: https://github.com/pytorch/pytorch/issues/129868
---
name: groups-leak-descriptors-fixed
description: Destroyed groups give their descriptors back.
tags: [gallery]
run: groups_leak_descriptors.py --fixed
values: {descriptors_gained: 'descriptors gained: (-?\d+)'}
expect:
  values:
    descriptors_gained: {max: 15}
