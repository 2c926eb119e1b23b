"""Advice on known causes. A hint never changes a verdict or a culprit."""
