"""Existing tests, which start their own ranks: running one, and looking for timing that fails it."""
