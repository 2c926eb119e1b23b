"""Patching and call sites, shared by `rank` and `c10d`. Standard library only."""
