"""Writes what happens in a process to the history."""
