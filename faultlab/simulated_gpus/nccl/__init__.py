"""NCCL's groups, operations and failures, on top of gloo."""
