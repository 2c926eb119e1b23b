"""The run folder on disk, and the model of what it records."""
