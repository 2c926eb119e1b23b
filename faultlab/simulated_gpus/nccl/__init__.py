"""Simulates NCCL on top of gloo.

`groups` builds a gloo group wherever the program asks for NCCL. `operations` issues each collective, and
`communicators` tracks it until it is known to be over. When gloo reports a lost peer, `failures` hides the
error and keeps the thread blocked until the watchdog acts, as NCCL would. `futures` does so for futures too.
"""
