"""Runs a scenario's case or a marked test: plainly, or as a share of a search."""

from __future__ import annotations

from collections.abc import Callable

import pytest

from faultlab.plugin.options import Share
from faultlab.plugin.running import TestLab
from faultlab.scenario import Scenario, protected


def run_test(
    item: pytest.Item, scenario: Scenario, share: Share | None, body: Callable[..., object] | None = None
) -> None:
    lab = TestLab(item)
    if share and not share.is_question:  # An audit makes a case of its own.
        scenario = protected(scenario)
    case = lab._case(scenario, body and lab._function(body))
    if share and share.is_question:
        from faultlab.plugin.auditing import ask

        ask(item, case, share.kind)
    elif share:
        from faultlab.plugin.searching import run_share

        run_share(item, case, share)
    else:
        lab._run_as_test(case)
