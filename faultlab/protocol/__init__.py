"""The plans, events and messages that cross a process boundary. It uses only the standard library."""
