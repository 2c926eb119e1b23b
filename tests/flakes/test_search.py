"""What a search concludes from the outcomes of its runs."""

import random

import pytest

from faultlab.report.terminal.flakes import describe_failure, replay_of
from faultlab.scenario import SandboxFlags
from faultlab.search.experiments import Rate
from faultlab.search.flakes.proofs import chance_of
from tests.flakes.scripted import NEVER_FIRES, REFUSAL, ScriptedSuite, pauses, searched, summary_of


def faults_of(search):
    return {(fault.rank[0], fault.at) for fault in search.planner.find.suspect.experiment.faults}


def test_a_test_that_never_fails_has_every_point_tried_from_its_last_collective_on(tmp_path):
    suite = ScriptedSuite(tmp_path, lambda *_: False)
    search = suite.search()
    while not search.planner.progress.further:
        search.step()
    search.conclude()
    tried = [(fault.rank[0], fault.at, fault.when) for _, schedule in suite.made[1:-1] for fault in schedule]
    assert set(tried[:2]) == {(0, "barrier", "after"), (1, "barrier", "after")}
    assert (
        len(set(tried))
        == len(search.planner.progress.tried)
        == len(search.planner.progress.planned)
        == 2 * 3 * 2
    )
    assert (search.shown, summary_of(search)[0]) == (None, "1 test: no flake found")


def test_a_race_is_proved_measured_and_tried_first_the_next_time(tmp_path):
    def fails(schedule, *_):
        return pauses(schedule, 1, "all_reduce") and schedule[0].duration > 0.1

    search = searched(tmp_path, fails)
    assert (search.verdict, faults_of(search), search.planner.find.suspect.cold) == (
        "flaky",
        {(1, "all_reduce")},
        True,
    )
    assert 0.05 < search.planner.find.delay_s[0] <= 0.1 < search.planner.find.delay_s[1] < 0.2
    assert describe_failure(search)[-3:] == [
        "  with the schedule: 10 of 10 runs failed; it also failed with real spawn",
        "  without it: 0 of 9 runs failed",
        "  replay: pytest test_it --fault-inject '{do: hold, rank: 1, at: all_reduce, when: after}'",
    ]
    again = searched(tmp_path, fails)
    assert (again.verdict, again.planner.progress.tried) == ("flaky", set())
    assert searched(tmp_path, lambda *_: False, runs=6).planner.earlier_finds
    assert not searched(tmp_path, lambda *_: False, runs=6).planner.earlier_finds


def test_a_race_that_takes_two_pauses_is_found_and_needless_ones_are_dropped(tmp_path):
    search = searched(tmp_path, lambda s, *_: pauses(s, 0, "init") and pauses(s, 1, "barrier"), runs=300)
    assert faults_of(search) == {(0, "init"), (1, "barrier")}


def test_a_failure_that_real_spawn_does_not_show_is_only_a_note(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, _: mode.warm and pauses(schedule, 0, "barrier"))
    assert (search.verdict, search.shown) == ("unexplained", None)
    assert "but not with real spawn" in summary_of(search)[2]


def test_a_single_failure_under_a_schedule_is_only_a_note(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, number: number == 3)
    assert (search.verdict, search.shown) == ("unexplained", None)
    assert "failed in 1 of 10 runs" in summary_of(search)[2]


def test_a_schedule_that_fails_only_sometimes_is_reported_with_its_rate(tmp_path):
    search = searched(tmp_path, lambda s, _, number: pauses(s, 0, "barrier") and number % 3 != 2)
    assert search.verdict == "flaky"
    assert 1 < search.planner.find.suspect.rate.failures < search.planner.find.suspect.rate.runs


@pytest.mark.parametrize("seed", range(2))
def test_a_test_that_fails_by_chance_gets_the_schedule_that_makes_it_certain(tmp_path, seed):
    draw = random.Random(seed).random
    search = searched(tmp_path, lambda s, *_: pauses(s, 0, "init") or draw() < 0.6, runs=200)
    assert (search.verdict, faults_of(search)) == ("flaky", {(0, "init")})
    assert search.planner.find.suspect.rate.always_failed
    assert search.job.fault_free.failures


def test_a_test_that_fails_by_chance_under_any_schedule_fails_with_its_rate(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, number: number % 2)
    assert (search.verdict, search.planner.find) == ("flaky", None)
    assert search.job.fault_free.failures > 1


def test_a_test_that_always_fails_is_not_called_flaky(tmp_path):
    search = searched(tmp_path, lambda *_: True)
    assert (search.verdict, search.planner.find) == ("failing", None)


def test_a_close_race_that_only_a_pause_lets_pass_is_flaky_even_in_a_short_search(tmp_path):
    search = searched(tmp_path, lambda schedule, *_: not schedule, runs=7)
    assert search.verdict == "flaky"


def test_a_test_that_cannot_run_twice_is_not_called_flaky(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, number: number > 0)
    assert (search.verdict, search.shown, search.job.survey.outcome) == ("not searched", None, "passed")


@pytest.mark.parametrize("trait", ["warm", "virtual_clock"])
def test_a_test_that_objects_to_a_shortcut_is_searched_without_it(tmp_path, trait):
    search = searched(tmp_path, lambda schedule, mode, _: getattr(mode, trait))
    assert (search.verdict, search.shown, search.planner.progress.is_whole) == ("searched", None, True)
    assert not getattr(search.job.mode, trait)


def test_a_test_that_passes_only_under_plain_pytest_keeps_that_outcome(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, _: mode.observed)
    assert (search.verdict, search.job.survey.outcome) == ("not searched", "passed")


@pytest.mark.parametrize("how", [True, REFUSAL])
def test_a_test_that_needs_its_code_in_its_working_folder_is_searched_from_the_copy(tmp_path, how):
    search = searched(tmp_path, lambda schedule, mode, _: not mode.code_from_copy and how)
    assert (search.verdict, search.shown, search.planner.progress.is_whole) == ("searched", None, True)


def test_a_test_that_the_sandbox_refuses_is_neither_failing_nor_flaky(tmp_path):
    search = searched(tmp_path, lambda *_: REFUSAL)
    assert (search.shown, search.verdict, summary_of(search)[1]) == (None, "refused", f"  test_it: {REFUSAL}")


def test_a_refusal_under_a_schedule_is_no_flake_and_leaves_the_search_unfinished(tmp_path):
    search = searched(tmp_path, lambda schedule, *_: pauses(schedule, 0, "barrier") and REFUSAL)
    heading, _, note, *_ = summary_of(search)
    assert (search.shown, search.planner.proofs) == (None, [])
    assert heading == "1 test: no flake found, but not every point was tried"
    assert REFUSAL in note


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (SandboxFlags(("/a b",), ("db:1",)), "'--fault-allow-write=/a b' --fault-allow-network=db:1"),
        (SandboxFlags(off=True), "--fault-no-sandbox"),
    ],
)
def test_a_replay_has_the_sandbox_of_its_search(tmp_path, flags, words):
    search = searched(tmp_path, lambda schedule, *_: pauses(schedule, 1, "barrier"))
    search.job.suite.sandbox = flags
    assert describe_failure(search)[-1].endswith(f"}}' {words}")


def test_a_test_without_ranks_takes_one_run(tmp_path):
    search = searched(tmp_path, lambda *_: False, ranks=0)
    assert (search.verdict, search.job.suite.runs) == ("no ranks", 1)


@pytest.mark.parametrize("seed", range(10))
def test_no_schedule_is_blamed_for_a_failure_by_chance(tmp_path, seed):
    draw = random.Random(seed).random
    search = searched(tmp_path, lambda *_: draw() < 0.35, runs=120)
    assert (search.verdict, search.planner.find) == ("flaky", None)
    assert replay_of(search) is None


@pytest.mark.parametrize(
    ("suspect", "without", "is_beyond_chance"),
    [((4, 10), (3, 10), False), ((3, 3), (0, 3), False), ((10, 10), (7, 10), False), ((5, 5), (0, 5), True)],
)
def test_the_run_that_raised_a_suspicion_is_no_evidence_for_it(suspect, without, is_beyond_chance):
    assert (chance_of(Rate(*suspect), Rate(*without)) <= 0.01) is is_beyond_chance


def test_a_pause_that_does_not_fire_is_tried_on_all_ranks(tmp_path):
    def fails(schedule, *_):
        if any(fault.at == "barrier" for fault in schedule):
            return schedule[0].rank == "all" or NEVER_FIRES
        return False

    search = searched(tmp_path, fails)
    assert replay_of(search).endswith("'{do: hold, rank: all, at: barrier, when: after}'")
    assert searched(tmp_path, fails).planner.earlier_finds


def test_a_run_in_which_the_pause_did_not_fire_is_no_pass_in_its_proof(tmp_path):
    search = searched(
        tmp_path, lambda s, _, n: pauses(s, 0, "barrier") and (n % 3 > 0 or NEVER_FIRES), runs=200
    )
    assert search.planner.find.suspect.rate.always_failed
    assert "more, a pause never fired" in "".join(describe_failure(search))


def test_a_point_that_never_fires_leaves_the_search_unfinished(tmp_path):
    search = searched(tmp_path, lambda s, *_: any(fault.at == "init" for fault in s) and NEVER_FIRES)
    assert summary_of(search)[0] == "1 test: no flake found, but not every point was tried"
    assert "4 never fired" in summary_of(search)[1]


@pytest.mark.parametrize(
    ("fails_with", "replayed"), [(lambda seeds: len(set(seeds)) > 1, 2), (lambda seeds: 7 in seeds, 1)]
)
def test_a_failure_that_depends_on_hash_seeds_is_replayed_with_them(tmp_path, fails_with, replayed):
    search = searched(tmp_path, fails_with=fails_with)
    seeds = tuple(map(int, replay_of(search).partition("--fault-hash-seeds=")[2].split(",")))
    assert (search.verdict, len(seeds), fails_with(seeds)) == ("flaky", replayed, True)
    assert "iterate over `sorted(...)`" in "".join(describe_failure(search))


def test_the_sessions_hash_seed_is_not_blamed_for_a_streak_of_failures(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, number: number < 7 or (number > 7 and number % 4))
    assert (search.verdict, search.planner.seed_proof) == ("flaky", None)


def test_hash_seeds_are_not_blamed_if_every_run_with_real_spawn_fails(tmp_path):
    search = searched(tmp_path, fails_with=lambda seeds: 7 not in seeds)
    assert (search.verdict, replay_of(search)) == ("failing", None)
    assert "whatever the hash seeds" in describe_failure(search)[1]


def test_a_proof_that_the_deadline_ends_is_neither_a_failure_nor_a_pass_and_goes_on_next_time(tmp_path):
    def fails(schedule, *_):
        return pauses(schedule, 1, "barrier")

    search = searched(tmp_path, fails, runs=4)
    assert (search.verdict, search.shown, search.job.suite.runs) == ("unproved", None, 4)
    search = searched(tmp_path, fails, runs=6)
    assert (search.verdict, search.planner.find) == ("flaky", None)
    assert "the time ended in the proof of a schedule" in describe_failure(search)[2]
    assert searched(tmp_path, fails, runs=24).planner.find


def test_a_first_run_that_fails_just_before_the_deadline_is_not_called_a_failure(tmp_path):
    search = searched(tmp_path, lambda schedule, mode, _: mode.warm, runs=2)
    assert (search.verdict, search.shown) == ("unproved", None)


def test_a_rank_that_was_not_seen_is_named(tmp_path):
    def with_a_third(story):
        story.join(story.call(story.world[0], "new_group"), 1, story.world, size=3, ranks=[0, 1, 2])

    lines = summary_of(searched(tmp_path, program=with_a_third))
    assert lines[0] == "1 test: no flake found, but not every point was tried"
    assert lines[1].endswith("rank 2 of 3 was never paused, as faultlab did not see such a process")


def test_each_of_many_ranks_that_do_the_same_is_paused(tmp_path):
    search = searched(tmp_path, ranks=5)
    assert search.planner.progress.paused_ranks == set(range(5))
    assert "never paused" not in summary_of(search)[1]
