"""Many runs: repeating, sweeping, hunting and shrinking."""
