"""Begins to observe a process, and starts its program."""
