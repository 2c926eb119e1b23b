# Runs all tests on the oldest and the newest release of torch and on its nightly build, so that a change in
# torch shows here before it reaches users. CONTRIBUTING.md says what to do when it fails.
name: torch

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: oldest, torch: torch==2.9.1, python: "3.10", channel: cpu}
          - {name: newest, torch: torch, python: "3.13", channel: cpu}
          - {name: nightly, torch: torch, python: "3.13", channel: nightly/cpu, flags: --pre}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Test
        env:
          TORCH: ${{ matrix.torch }}
          TORCH_OPTIONS: --index-url https://download.pytorch.org/whl/${{ matrix.channel }} ${{ matrix.flags }}
        run: make test-torch
