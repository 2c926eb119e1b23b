"""The model of a training job: its steps, saves and state, and how two runs of it compare.

faultlab knows nothing about the user's training code, so it infers all of this from a run's history. Each
module builds on those above it:

    recording/   runs inside the ranks, and records digests of the weights and of each written file
    steps        decides what counts as a step
    replicas     decides which parameters should be equal on which ranks, and whether they are
    files        replays the file operations, to know who wrote, renamed or removed each file
    saves        tells checkpoints from logs, and groups checkpoint files into saves
    model        joins a run's launches and restarts into one `Training`, which ends in a `FinalState`
    differences  lists how two final states differ
    causes       finds what a resumed job had not restored, and what an interrupted save lacks
    reference    compares a job with its fault-free runs, on the parts where those runs agree

`checks/final_state.py` applies the comparison to a launch. This file imports nothing, because ranks import
`recording` and must not pay for the rest.
"""
