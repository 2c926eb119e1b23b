"""Helpers for Linux: /proc, pidfds, sockets and reaping. This package uses only the standard library."""
