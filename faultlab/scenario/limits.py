"""The limits on a scenario. They lie far above real use, so that only a runaway or hostile file meets one."""

FILE_BYTES = 256 * 1024  # The parser is pure Python, and takes seconds for more.
NESTING = 32  # Reading and expanding both recurse, and must stay within Python's stack.
# A few lines of nested aliases can stand for billions of values, so an alias counts as all that it stands
# for. Keys count too.
FILE_VALUES = 10_000

# A matrix multiplies a file. These three bound the time and memory that all of its cases take together.
CASES = 1_000
EXPANDED_VALUES = 100_000
EXPANDED_CHARACTERS = 4_000_000

COMMAND_CHARACTERS = 32 * 1024  # shlex is slow on a long line.
RANKS = 1_024  # All ranks are processes on one machine.
FAULTS = 256  # Some rules compare each fault of a launch with every other.
LAUNCHES = 64  # The rules are applied again for each entry of `then`.
ACCEPTANCES = 256  # Each is compared with every finding of every run.
JOBS = 256  # Each run that goes on at the same time has a thread.
DURATION_S = 7 * 24 * 3600  # epoll takes no timeout beyond 24 days.
PROBLEMS_SHOWN = 50  # Nobody reads more, and each one costs a search for a similar name.
