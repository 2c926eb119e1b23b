"""Fault-injection tests for programs built on torch.distributed."""
