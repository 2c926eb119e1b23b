"""The code that runs inside an observed process: a rank, or a launcher such as torchrun.

1. The process gets its plan, in `startup.main` if the harness started it, or in `descendant` if a command
   did. `startup.session` then installs the taps, and starts the recorder and the `control_thread`.
2. The taps report each call of the program to `recording.recorder`, which writes the call to the history.
3. `triggers` counts the arrivals at each point. When a fault is due, `actions` carries it out.
4. `endings` records what is still alive when the process ends, and `shutdown` ends a forked process.
"""
