"""Carries out one run of a scenario: makes its launches and baselines, judges it and stores the result."""
