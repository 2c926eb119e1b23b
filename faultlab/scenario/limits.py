"""Bounds on a scenario, far above real use, so that a hostile or runaway file is refused quickly."""

FILE_BYTES = 256 * 1024
NESTING = 32
FILE_VALUES = 10_000  # keys count too, and aliases count as what they stand for
CASES = 1_000
EXPANDED_VALUES = 100_000  # over all the cases of one file
EXPANDED_CHARACTERS = 4_000_000
COMMAND_CHARACTERS = 32 * 1024
RANKS = 1_024
FAULTS = 256
LAUNCHES = 64
DURATION_S = 7 * 24 * 3600  # epoll takes no timeout beyond 24 days
PROBLEMS_SHOWN = 50
