"""Every scenario under scenarios/ ends as it says: it passes, or shows its known bug."""

import importlib.util
import os

import pytest

from faultlab.scenario import find, load
from tests.support import ROOT

EXTRAS = {"lightning", "accelerate", "torchft"}
IN_THE_DEFAULT_SUITE = {"forced_exit", "peer_death", "error_handlers"}


def cases():
    for path in find([ROOT / "scenarios"]):
        for case in load(path, check_files=False):
            marks = () if path.parent.name in IN_THE_DEFAULT_SUITE else pytest.mark.slow
            yield pytest.param(case, id=f"{path.parent.name}/{case.name}", marks=marks)


@pytest.mark.parametrize("case", list(cases()))
def test_scenario(lab, case):
    for extra in EXTRAS & set(case.tags):
        if not (importlib.util.find_spec(extra) or os.environ.get("CI")):
            pytest.skip(f"needs faultlab[{extra}]")
    verdicts = {"pass"} if case.known_bug is None else {"fail"} if case.known_bug.strict else {"fail", "pass"}
    assert lab.run(case).verdict in verdicts
