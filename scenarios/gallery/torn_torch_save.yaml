name: torn-torch-save
description: After a kill in mid-save, the job cannot start again.
tags: [gallery]
run: torn_torch_save.py
faults:
  - {do: kill, rank: 0, at: 'write:state.*', nth: 2, bytes: 1KB}
expect:
  ranks:
    survivors: {exit: nonzero}
then:
  - expect:
      ranks:
        all: {exit: 0, output: 'steps done: 1'}
known_bug:
  fails: [outcome]
  match: 'failed reading zip archive'
  link: https://github.com/Lightning-AI/pytorch-lightning/issues/19970
---
name: torn-torch-save-fixed
description: The job resumes from the last whole checkpoint.
tags: [gallery]
run: torn_torch_save.py --fixed
faults:
  - {do: kill, rank: 0, at: 'write:state.*', nth: 2, bytes: 1KB}
expect:
  ranks:
    survivors: {exit: nonzero}
then:
  - expect:
      ranks:
        all: {exit: 0, output: 'steps done: 1'}
