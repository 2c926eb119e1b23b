"""The clock of a run: the real one, or one that jumps to the next timer when every process is waiting."""
