"""The faults that a search can try."""
