"""What a process writes to the history."""
