"""Simulates NCCL on top of gloo, as the backend that the installed torch would choose for it.

`groups` builds a gloo group wherever the program asks for NCCL. `operations` issues each collective unless
`refusals` objects, and `communicators` tracks it until it is known to be over. `connections` waits for the
peers where NCCL connects and disconnects. When gloo reports a lost peer, `failures` hides the error and keeps
the thread blocked until `watchdog` acts, as NCCL would. `futures` does so for futures too.
"""
