"""The virtual clock, which jumps to the next timer whenever every process of a run is waiting.

A C library (`native/`) is preloaded into each process. It adds a shared offset to every clock, and publishes
the deadline of each timed wait in shared `memory`. The `controller` raises that offset when `tree` finds all
threads blocked and `sockets` finds no data on its way. `pollers` decides how far.
"""
