"""The model of a training job: its steps, saves and state, and how two runs of it compare.

faultlab knows nothing about the user's training code, so it infers all of this from a run's history. Each
module builds on those above it:

    recording/   runs inside the ranks, and records the weights, the variables, the batches and each file
    sizes        gives the difference between two tensors a size
    steps        decides what counts as a step
    replicas     decides which parameters should be equal on which ranks, and whether they are
    variables    gives the variables with which a rank entered each step
    files        replays the file operations, to know who wrote, renamed or removed each file
    saves        tells checkpoints from logs, and groups checkpoint files into saves
    model        joins a run's launches and restarts into one `Training`, which ends in a `FinalState`
    commits      tells whether a save was whole, and `lost_saves` whether the job fell back past one
    ledger       lists the samples of each step, and `slips` finds those that were repeated or skipped
    trajectory   follows the weights beside those of the fault-free runs, and allows for rounding
    differences  lists how two final states differ, and `relevance` says which of that matters
    restarts     sets what a rank began an attempt with beside what it had before; `changes` lists variables
    losses       collects what was lost, from `lost_weights`, `lost_rates` and their kin
    resizing     compares a job's whole tensors and samples across a change of its world size
    reference    compares a job with its fault-free runs, on the parts where those runs agree

`checks/final_state.py` applies the comparison to a launch. This file imports nothing, because ranks import
`recording` and must not pay for the rest.
"""
