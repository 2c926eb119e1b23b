"""Looks for harmless timing that makes an existing pytest test fail. This is `--fault-flakes`.

1. `job` runs one test in a pytest of its own, and `runs` reads the test's outcome from such a run.
2. `happens_before` orders the calls of a run without faults, and `leads` finds the pairs that are unordered.
3. `pauses` lists the schedules to try, with those for the leads first. `seeds` and `ports` add the other
   things that differ between real runs.
4. `search` tries them, `proofs` decides which of them to blame, and `races` names the two lines that race.
5. `turns` shares the time among the tests of the `suite`, and `memory` lets the next search go on from there.
"""
