from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from faultlab.scenario import Scenario, dump, load
from faultlab.scenario.placeholders import escape

EVERYTHING = Path(__file__).parent.parent / "stored" / "1" / "everything.yaml"


def test_only_the_keys_that_were_set_are_written(one, tmp_path):
    scenario = one("""\
        faults: {at: AllReduce, do: DELAY, rank: [1], duration: 0.25}
        run: train.py --steps 5
        expect: {ranks: {all: {exit: [0]}}}
        """)
    assert dump(scenario) == (
        "version: 1\n"
        "name: case\n"
        f"run: {tmp_path}/train.py --steps 5\n"
        "faults:\n"
        "  - {do: delay, rank: 1, at: all_reduce, duration: 250ms}\n"
        "expect:\n"
        "  ranks:\n"
        "    all: {exit: 0}\n"
    )


def test_every_key_survives(write):
    [scenario] = load(EVERYTHING, check_files=False)
    assert (scenario.time_limit, scenario.faults[0].bytes, scenario.faults[-1].rate) == (90, 1024, 1e6)
    text = dump(scenario)
    assert load(write(text), check_files=False) == [scenario]
    assert YAML(typ="safe").load(text)["env"]["LR"] == "0.10"


_PIECES = st.sampled_from(
    [*" '\"\\\n\t#:,[]{}$&*!|-\x85\u2028\ufeff", "${", "${here}", "null", "1", "2s", "<<"]
)
_TEXT = st.lists(_PIECES | st.characters(min_codepoint=1, codec="utf-8"), max_size=5).map("".join)
_JSON = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False) | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_TEXT, inner, max_size=2),
    max_leaves=4,
)


def test_any_text_and_number_survives(write):
    @settings(derandomize=True, deadline=None, database=None, max_examples=100)
    @given(text=_TEXT, value=_JSON, seconds=st.floats(0, 1e5))
    def survives(text, value, seconds):
        scenario = Scenario(
            description=text,
            command=[["sh", escape(text)]],
            env={"A" + text.replace("=", ""): escape(text)},
            faults=[{"do": "raise", "rank": 0, "message": text, "later": seconds}],
            expect={"values": {"a": {"equals": value}}},
        )
        assert load(write(dump(scenario).encode()), check_files=False) == [scenario]

    survives()
