"""How a process ends, and what is recorded then."""
