from tests.search.test_commands import typed  # noqa: F401  (a fixture)
