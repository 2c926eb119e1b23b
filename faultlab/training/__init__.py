"""The model of a training job: its steps, saves and state, and how two runs of it compare."""
