"""The harness's half of the sandbox, which prepares each run's copy and rules, and reports refusals."""
