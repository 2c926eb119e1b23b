"""What a search concludes from the outcomes of its runs."""

import random

import pytest

from faultlab.plugin.existing import outcomes
from faultlab.report.terminal.flakes import describe_failure
from faultlab.scenario import SandboxFlags
from faultlab.search.flakes.search import Turns
from tests.flakes.scripted import REFUSAL, ScriptedSuite, pauses, searched


def faults_of(search):
    return {(fault.rank[0], fault.at) for fault in search.planner.find.experiment.faults}


def test_a_test_that_never_fails_has_every_point_tried_from_its_last_collective_on(tmp_path):
    suite = ScriptedSuite(tmp_path, lambda *_: False)
    search = suite.search()
    while not search.planner.combined:
        search.step(60)
    search.conclude()
    tried = [(fault.rank[0], fault.at, fault.when) for _, (fault,) in suite.made[1:-1]]
    assert set(tried[:2]) == {(0, "barrier", "after"), (1, "barrier", "after")}
    assert len(set(tried)) == search.planner.tried == search.planner.planned == 2 * 3 * 2
    assert (search.shown, outcomes.entry_of(search).kind) == (None, "searched")


def test_a_race_is_proved_measured_and_tried_first_the_next_time(tmp_path):
    def fails(schedule, *_):
        return pauses(schedule, 1, "all_reduce") and schedule[0].duration > 0.1

    search = searched(tmp_path, fails)
    assert (search.verdict, faults_of(search), search.planner.find.cold) == (
        "flaky",
        {(1, "all_reduce")},
        True,
    )
    assert 0.05 < search.planner.delay_s[0] <= 0.1 < search.planner.delay_s[1] < 0.2
    assert describe_failure(search)[-3:] == [
        "  with the schedule: 10 of 10 runs failed; it also failed with real spawn",
        "  without it: 0 of 10 runs failed",
        "  replay: pytest test_it --fault-inject '{do: hold, rank: 1, at: all_reduce, when: after}'",
    ]
    again = searched(tmp_path, fails)
    assert (again.verdict, again.planner.tried) == ("flaky", 0)
    assert searched(tmp_path, lambda *_: False, runs=5).planner.earlier_finds
    assert not searched(tmp_path, lambda *_: False, runs=5).planner.earlier_finds


def test_a_race_that_takes_two_pauses_is_found_and_needless_ones_are_dropped(tmp_path):
    search = searched(tmp_path, lambda s, *_: pauses(s, 0, "init") and pauses(s, 1, "barrier"), runs=300)
    assert faults_of(search) == {(0, "init"), (1, "barrier")}


def test_a_failure_that_real_spawn_does_not_show_is_only_a_note(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, _: mode.warm and pauses(schedule, 0, "barrier"))
    assert (search.verdict, search.shown) == ("searched", None)
    assert "but not with real spawn" in outcomes.entry_of(search).lines[0]


def test_a_single_failure_under_a_schedule_is_only_a_note(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, number: number == 3)
    assert (search.verdict, search.shown) == ("searched", None)
    assert "failed in 1 of 10 runs" in outcomes.entry_of(search).lines[0]


def test_a_schedule_that_fails_only_sometimes_is_reported_with_its_rate(tmp_path):
    search = searched(tmp_path, lambda s, _, number: pauses(s, 0, "barrier") and number % 3 != 2)
    assert search.verdict == "flaky"
    assert 1 < search.planner.find.rate.failures < search.planner.find.rate.runs


@pytest.mark.parametrize("seed", range(2))
def test_a_test_that_fails_by_chance_gets_the_schedule_that_makes_it_certain(tmp_path, seed):
    draw = random.Random(seed).random
    search = searched(tmp_path, lambda s, *_: pauses(s, 0, "init") or draw() < 0.6, runs=200)
    assert (search.verdict, faults_of(search)) == ("flaky", {(0, "init")})
    assert search.planner.find.rate.always_failed
    assert search.job.fault_free.failures


def test_a_test_that_fails_by_chance_under_any_schedule_fails_with_its_rate(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, number: number % 2)
    assert search.verdict == "flaky"
    assert search.job.fault_free.failures > 1


def test_a_test_that_always_fails_is_not_called_flaky(tmp_path):
    search = searched(tmp_path, lambda *_: True)
    assert (search.verdict, search.planner.find) == ("failing", None)


def test_a_test_that_cannot_run_twice_is_not_called_flaky(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, number: number > 0)
    assert (search.verdict, search.shown, search.job.survey.outcome) == ("not searched", None, "passed")


@pytest.mark.parametrize("trait", ["warm", "virtual_clock"])
def test_a_test_that_objects_to_a_shortcut_is_searched_without_it(tmp_path, trait):
    search = searched(tmp_path, lambda schedule, mode, _: getattr(mode, trait))
    assert (search.verdict, search.shown, search.planner.tried) == ("searched", None, search.planner.planned)
    assert not getattr(search.job.mode, trait)


def test_a_test_that_passes_only_under_plain_pytest_keeps_that_outcome(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, _: mode.observed)
    assert (search.verdict, search.job.survey.outcome) == ("not searched", "passed")


@pytest.mark.parametrize("how", [True, REFUSAL])
def test_a_test_that_needs_its_code_in_its_working_folder_is_searched_from_the_copy(tmp_path, how):
    search = searched(tmp_path, lambda schedule, mode, _: not mode.code_from_copy and how)
    assert (search.verdict, search.shown, search.planner.tried) == ("searched", None, search.planner.planned)


def test_a_test_that_the_sandbox_refuses_is_neither_failing_nor_flaky(tmp_path):
    search = searched(tmp_path, lambda *_: REFUSAL)
    assert (search.shown, outcomes.entry_of(search)[1:3]) == (None, ("refused", REFUSAL))


def test_a_refusal_under_a_schedule_is_no_flake_and_leaves_the_search_unfinished(tmp_path):
    search = searched(tmp_path, lambda schedule, *_: pauses(schedule, 0, "barrier") and REFUSAL)
    entry = outcomes.entry_of(search)
    assert (search.shown, search.planner.suspects, entry.kind) == (None, [], "unfinished")
    assert REFUSAL in entry.lines[0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (SandboxFlags(("/a b",), ("db:1",)), "'--fault-allow-write=/a b' --fault-allow-network=db:1"),
        (SandboxFlags(off=True), "--fault-no-sandbox"),
    ],
)
def test_a_replay_has_the_sandbox_of_its_search(tmp_path, monkeypatch, flags, words):
    monkeypatch.setattr(ScriptedSuite, "sandbox", flags)
    search = searched(tmp_path, lambda schedule, *_: pauses(schedule, 1, "barrier"))
    assert describe_failure(search)[-1].endswith(f"}}' {words}")


def test_a_test_without_ranks_takes_one_run(tmp_path):
    search = searched(tmp_path, lambda *_: False, ranks=0)
    assert (search.verdict, search.job.fault_free.runs) == ("no ranks", 1)


@pytest.mark.parametrize(
    ("seconds", "kinds"),
    [
        (12, ["unfinished"] * 4),
        (3, ["unfinished", "no time", "no time", "no time"]),
        (100, ["searched"] * 4),
    ],
)
def test_tests_take_turns_within_one_budget(tmp_path, monkeypatch, seconds, kinds):
    suite = ScriptedSuite(tmp_path, lambda *_: False)
    monkeypatch.setattr(
        "faultlab.search.flakes.search.time", type("Time", (), {"monotonic": lambda: suite.runs})
    )
    searches = [suite.search(f"test_{number}") for number in range(4)]
    assert set(Turns(seconds, suite).spend(searches)) == set(searches)
    assert suite.runs == seconds + 2
    assert [outcomes.entry_of(search).kind for search in searches] == kinds
