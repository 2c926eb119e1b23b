"""Digests of a job's training state: its weights at each step, and the content of the files that it saves."""
