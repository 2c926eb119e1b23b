import json
import pickle
import re
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from faultlab.scenario import Expect, Fault, KnownBug, RankExpect, Scenario, ScenarioError, schema


def test_a_fault_takes_canonical_form():
    fault = Fault(
        do="Signal", rank=1, at="AllReduce", signal=signal.SIGUSR1, later=timedelta(milliseconds=250)
    )
    assert (fault.do, fault.rank, fault.at, fault.signal, fault.later) == (
        "signal",
        (1,),
        "all_reduce",
        "SIGUSR1",
        0.25,
    )
    assert (fault.nth, fault.when, fault.times, fault.target) == (1, "before", 1, "self")
    assert fault.describe() == "{do: signal, rank: 1, at: all_reduce, later: 250ms, signal: SIGUSR1}"


def test_the_point_is_start_unless_the_fault_follows_another():
    assert Fault(do="kill", rank=0).at == "start"
    assert Fault(do="kill", rank=0, follows="a").at is None
    assert Fault(do="kill", rank=0, follows="a", at="start").at == "start"


@pytest.mark.parametrize(
    ("given", "victim", "harmless", "network"),
    [
        ({"do": "kill"}, True, False, False),
        ({"do": "freeze"}, True, False, False),
        ({"do": "freeze", "duration": 1}, False, False, False),
        ({"do": "delay", "duration": 1}, False, True, False),
        ({"do": "throttle", "rate": "1MB/s"}, False, True, True),
        ({"do": "partition"}, False, False, True),
    ],
)
def test_kinds_of_fault(given, victim, harmless, network):
    fault = Fault(rank=0, **given)
    assert (fault.makes_victim, fault.is_harmless, fault.is_network) == (victim, harmless, network)


def test_python_objects_stand_for_their_names():
    assert Fault(do="raise", rank=0, error=json.JSONDecodeError).error == "json.decoder.JSONDecodeError"
    assert Fault(do="raise", rank=0, error=OSError).error == "OSError"
    expected = RankExpect(
        raises=[KeyError, "x.Y"], exit=[signal.SIGKILL, -15, 3], match=re.compile("a", re.I)
    )
    assert expected.raises == ("KeyError", "x.Y")
    assert expected.exit == ("SIGKILL", "SIGTERM", 3)
    assert expected.match == "(?i)a"


def test_models_are_frozen_and_checked_when_built_directly():
    with pytest.raises(ValueError, match="frozen"):
        Fault(do="kill", rank=0).nth = 2
    with pytest.raises(ValueError, match="delay needs `duration`"):
        Fault(do="delay", rank=0)
    with pytest.raises(ValueError, match="rank 2 is out of range"):
        Scenario(run="a.py", faults=[{"do": "kill", "rank": 2}])
    with pytest.raises(ValueError, match="is one case"):
        Scenario(matrix={"a": [1, 2]})
    with pytest.raises(ValueError, match="no value in a finished Scenario"):
        Scenario(command="python ${here}/a.py")


def test_the_more_specific_expectation_wins_key_by_key():
    expect = Expect(
        ranks={"all": {"exit": 0, "output": "a"}, "victims": {"exit": "kill"}, 1: {"output": "b"}}
    )
    assert expect.for_rank(0, victim=False) == RankExpect(exit=0, output="a")
    assert expect.for_rank(0, victim=True) == RankExpect(exit="SIGKILL", output="a")
    assert expect.for_rank(1, victim=True) == RankExpect(exit="SIGKILL", output="b")
    assert Expect().for_rank(0, victim=True) == RankExpect()


@pytest.mark.parametrize(
    ("run", "words", "function"),
    [
        ("/x/a.py --at b:c", ("/x/a.py", "--at", "b:c"), None),
        ("-m a.b c", ("-m", "a.b", "c"), None),
        ("/x:y/a.py:main", ("/x:y/a.py:main",), ("/x:y/a.py", "main")),
        ("a.b:main", ("a.b:main",), ("a.b", "main")),
        (Path("/x y/a.py"), ("/x y/a.py",), None),
    ],
)
def test_kinds_of_program(run, words, function):
    scenario = Scenario(run=run)
    assert (scenario.run, scenario.function) == (words, function)


def test_later_launches_inherit_from_the_first():
    first, second, third = Scenario(
        run="/a.py",
        ranks=4,
        env={"A": 1, "B": 1},
        values={"x": "(x)"},
        faults=[{"do": "kill", "rank": 3}],
        expect={"store_removed": True},
        then=[{"env": {"B": 2}, "values": {"y": "(y)"}, "ranks": 2}, {"command": "true"}],
    ).launches()
    assert (len(first.faults), first.then, first.env) == (1, (), {"A": "1", "B": "1"})
    assert (second.run, second.ranks, second.faults, second.expect) == (("/a.py",), 2, (), Expect())
    assert (second.env, list(second.values), second.then) == ({"A": "1", "B": "2"}, ["x", "y"], ())
    assert (third.run, third.command, third.ranks, third.env) == (None, (("true",),), 4, first.env)


def test_replace_validates_and_keeps_the_rest(one):
    scenario = one("command: sh -c 'echo $${A}'\ncomm_timeout: 3s\nthen: [{ranks: 3}]")
    copy = scenario.replace(seed=7, comm_timeout=None)
    assert (copy.seed, copy.comm_timeout, scenario.seed, copy.source) == (7, None, None, scenario.source)
    assert copy.replace(seed=None, comm_timeout=3) == scenario
    with pytest.raises(ScenarioError, match="there is no launcher 1"):
        scenario.replace(faults=[Fault(do="kill", launcher=1)])


def test_scenarios_and_errors_cross_processes(one):
    scenario = one("run: train.py\nfaults: [{do: kill, rank: 1}]")
    assert pickle.loads(pickle.dumps(scenario)) == scenario
    with pytest.raises(ScenarioError) as caught:
        scenario.replace(ranks=1)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("model", [Scenario, Fault, Expect, RankExpect, KnownBug])
def test_typed_keywords_match_the_model(model):
    typed = getattr(sys.modules[model.__module__], f"{model.__name__}Keys")
    assert list(typed.__annotations__) == list(model.model_fields)
    assert typed.__required_keys__ == {
        key for key, field in model.model_fields.items() if field.is_required()
    }


def test_the_schema_refuses_unknown_keys_and_lists_the_actions():
    assert schema()["additionalProperties"] is False
    assert "partition" in schema()["$defs"]["Fault"]["properties"]["do"]["anyOf"][0]["enum"]


def test_torch_is_not_imported_even_to_look_for_its_modules(write):
    code = "import sys, faultlab.scenario as s; s.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, write("preload: torch._dynamo")], check=True, timeout=60)
