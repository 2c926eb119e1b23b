"""Answers the requests of observed processes, and fires the faults that they trigger."""
