"""How a process comes to be observed, and starts its program."""
