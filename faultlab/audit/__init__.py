"""The audit: learns what a job does, and asks fixed questions of it with faults of its own choosing."""
