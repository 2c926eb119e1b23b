"""The names that pytest, its children and the recording process share under `--fault-record`.

Every Python that a test starts imports this module, so it imports nothing.
"""

RECORD_VARIABLE = "FAULTLAB_RECORD"  # the recording process's private folder, which has its control socket
# pytest adds a line of JSON to this file there as each test begins and ends: the time, and a name or null.
TESTS_FILE = "tests"
