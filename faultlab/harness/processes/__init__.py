"""Starts, tracks and ends the processes of a launch."""
