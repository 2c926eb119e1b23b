"""What the harness watches for: starvation, deadlocks, leaks and files left behind."""
