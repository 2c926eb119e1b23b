"""The recording process of `pytest --fault-record`, which watches ranks that faultlab has not started.

1. Each pytest that runs tests starts one such process through `client`. It is no child of pytest, and has a
   session of its own, so it can still write a record when pytest has been killed.
2. pytest notes in a file which test is running. A passing test costs it nothing more.
3. A child of pytest that uses torch joins `server`, which puts it in one of its `launches`. There it is
   observed as any rank is, and its stacks are sampled. Nothing here ends or pauses it.
4. When a test fails, or pytest ends in the middle of one, `endings` works out from the history whether the
   ranks hung, and which samples show that. `keeping` then writes the run folder.
"""
