"""The keeper's half of the sandbox, which answers system calls. It uses only the standard library."""
