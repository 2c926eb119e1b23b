"""Scenario files: finding, reading, expanding and writing them."""
