import re
from pathlib import Path

import pytest

from faultlab.protocol.actions import ACTIONS
from faultlab.scenario import Expect, Fault, RankExpect, Scenario, load
from faultlab.scenario.vocabulary import POINTS

PAGE = (Path(__file__).parents[2] / "docs/scenarios.md").read_text()


def test_the_examples_load(write):
    examples = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert [len(load(write(example))) for example in examples] == [1, 1, 1, 4]


@pytest.mark.parametrize(
    "names", [ACTIONS, POINTS, *(model.model_fields for model in (Scenario, Fault, Expect, RankExpect))]
)
def test_every_name_is_documented(names):
    assert [name for name in names if not re.search(rf"`{name}[`:]", PAGE)] == []
