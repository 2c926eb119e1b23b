"""Looks for harmless timing that makes an existing pytest test fail. This is `--fault-flakes`.

`job` runs one test in a pytest of its own, and `runs` reads the test's outcome from such a run. `pauses`
lists the schedules to try, and `search` tries them and proves what it finds. `races` names the two lines
that race.
"""
