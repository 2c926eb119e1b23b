"""NCCL's operations, whose calls return once the work is queued on a stream.

What blocks on a peer is then the stream, and the program only when it next needs a value. So a wait is
recorded for the time that a stream spends on it. Nothing here makes the program wait for its GPU.
"""
