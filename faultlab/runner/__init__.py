"""Runs scenarios: launches in order, baselines, and the verdict."""
