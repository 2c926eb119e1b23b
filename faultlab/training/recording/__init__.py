"""Runs inside the ranks, and records digests of the weights and of each file that the job writes."""
