"""Runs an existing pytest test below faultlab, for `--fault-flakes` and `--fault-inject`.

`python -m faultlab.rank.one_test FOLDER` runs pytest as the user called it, but for one test alone. It is a
package because `multiprocessing` runs any other main module again in each spawned child.

The other modules act in every process of such a run. `children` gives the test's processes their hash seeds
and numbers, `ports` follows the ports of its stores, and `functions` notes which of the user's code ran.
They write to the run's `notes`, since a process that is not a rank may not be observed.
"""
