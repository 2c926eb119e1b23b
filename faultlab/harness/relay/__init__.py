"""The relay is a process that carries the TCP connections of a launch, and makes them fail.

Ranks connect to its `listeners` in place of their peers and stores. The `router` applies the `rules` of the
network faults to each connection, and `streams` move the bytes. It imports only the standard library.
"""
