# Builds the wheel and the sdist of a release, and audits the example job with that wheel. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-22.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - name: Build
        run: make wheel
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: test -f "dist/faultlab-${GITHUB_REF_NAME#v}.tar.gz"
      - name: Install the wheel
        run: python -m pip install --quiet dist/faultlab-*.whl
      - name: Audit the example
        uses: ./
        with:
          working-directory: docs/examples
          command: torchrun --nproc-per-node 2 train.py
          args: --only clean,crash,stall
          install: "false"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error
