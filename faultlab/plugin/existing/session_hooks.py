"""Ends the processes that a conftest has started for the whole session, such as a Pool of ranks."""

from __future__ import annotations

import os
from types import ModuleType

import pytest

from faultlab.system import linux


def finish_early(session: pytest.Session) -> None:
    """Each run starts its own, and these would hold the ports that those need."""
    if not linux.children(os.getpid()):
        return
    arguments = {"session": session, "exitstatus": pytest.ExitCode.OK}
    for hook in reversed(session.config.hook.pytest_sessionfinish.get_hookimpls()):
        is_conftest = isinstance(hook.plugin, ModuleType) and hook.plugin_name.endswith("conftest.py")
        if is_conftest and not (hook.wrapper or hook.hookwrapper):
            finish = hook.function
            hook.function = lambda *_: None  # type: ignore[misc]
            finish(*(arguments[name] for name in hook.argnames))
