"""The run folder on disk, and the model of what it records. `reader.read` turns the one into the other."""
