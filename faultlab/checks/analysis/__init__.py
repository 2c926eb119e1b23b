"""What several checks need to work out from a history."""
