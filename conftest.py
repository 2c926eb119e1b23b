"""Shared by all tests. The plugin itself is loaded through its entry point, as it is for users."""

import os

import pytest

from faultlab.harness.clock import library

pytest_plugins = ["pytester"]


def pytest_configure():
    """The clock library follows its sources without a new install."""
    library.build_in_place()
    # This saves each search its cold run. The tests that are about hash seeds unset it.
    os.environ.setdefault("PYTHONHASHSEED", "0")
    # The bugs that the tests plant must not annotate a pull request. The tests of annotations set it again.
    os.environ.pop("GITHUB_ACTIONS", None)


@pytest.fixture(autouse=True, scope="session")
def _runs_in_a_temporary_folder(pytestconfig, tmp_path_factory):
    pytestconfig.option.fault_out = pytestconfig.option.fault_out or str(tmp_path_factory.mktemp("runs"))
