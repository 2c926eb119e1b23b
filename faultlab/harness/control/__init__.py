"""The requests of observed processes, and the firing of faults."""
