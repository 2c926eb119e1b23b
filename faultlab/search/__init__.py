"""Makes many runs of one program to find its bugs.

`engine` holds the one loop that every search uses. A `Job` (in `job`) runs the program, and a `Planner`
chooses the experiments and judges their runs. The planners are in `repeat`, `sweep`, `hunt` and `flakes`,
and in the package `faultlab.audit`.
"""
