"""Linux helpers: /proc, pidfds, loopback and the reaper. Standard library only."""
