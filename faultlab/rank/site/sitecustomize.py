"""Brings faultlab into a new Python process. This folder comes first on the process's PYTHONPATH.

faultlab is loaded by its path, since a command may run the Python of another environment. If this file has
displaced another `sitecustomize`, that one still runs.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if "faultlab" not in sys.modules:
        root = os.path.dirname(os.path.dirname(os.path.dirname(here)))
        _load("faultlab", [root])
    try:
        _load("sitecustomize", sys.path)
    finally:
        is_recorded = importlib.import_module("faultlab.protocol.recording").RECORD_VARIABLE in os.environ
        importlib.import_module(
            f"faultlab.rank.{'startup.recorded' if is_recorded else 'descendant'}"
        ).start()


def _load(name: str, path: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, path)
    if spec and spec.loader:
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if sys.version_info[:2] >= (3, 10):  # noqa: UP036 (a command may call any Python)
    _start()
