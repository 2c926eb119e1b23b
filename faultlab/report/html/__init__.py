"""The page and the trace of a run."""
