"""The relay: a process that carries a launch's connections, and makes them fail. Standard library only."""
