import pytest

from faultlab.scenario import Fault, load
from faultlab.search.arrivals import Arrival, RankKey, Scope
from faultlab.search.examples import FOLDER, Examples
from faultlab.search.experiments import Experiment
from faultlab.search.hunt import Schedules
from tests.search.searching import case_of, hunted


def shrunk(case, *faults, at="collective"):
    """Have a hunt find these faults in its example database, and return what it shrinks them to."""
    Examples(case.out, case.scenario.name).save(Experiment.of(*faults))
    search = hunted(case, "kill,delay", at, runs=1)
    (bug,) = search.bugs
    search._shrink(bug)
    return bug.experiment


@pytest.mark.slow
def test_it_follows_one_fault_to_the_second_and_tries_that_first_next_time(tmp_path):
    case = case_of("bad_clean_up", tmp_path)
    (failure,) = hunted(case, "raise", "point:work,point:clean_up", runs=9).bugs
    assert [fault.at for fault in load(failure.reproducer)[0].faults] == ["point:work", "point:clean_up"]
    assert hunted(case, "raise", runs=1, seed=2).counts == {"fail": 1}
    assert hunted(case, "delay", runs=1).counts == {"pass": 1}


@pytest.mark.slow
def test_it_shrinks_to_the_fewest_faults_and_ranks_and_the_earliest_point(tmp_path):
    delay = Fault(do="delay", rank=0, at="all_reduce", duration=0.01)
    kill = Fault(do="kill", rank=2, at="all_reduce", nth=5, when="after")
    experiment = shrunk(case_of("always_bad_handler", tmp_path, ranks=3), delay, kill)
    assert ([fault.describe() for fault in experiment.faults], experiment.ranks) == (
        ["{do: kill, rank: 1, at: all_reduce}"],
        2,
    )


@pytest.mark.slow
def test_it_does_not_shrink_to_a_world_size_that_the_program_is_not_written_for(tmp_path):
    case = case_of("counts_ranks", tmp_path, ranks=3, expect={"values": {"result": {"equals": 3}}})
    experiment = shrunk(case, Fault(do="kill", rank=1, at="all_reduce"))
    assert (len(experiment.faults), experiment.ranks) == (1, None)


@pytest.mark.slow
def test_it_allows_for_a_failure_that_comes_only_sometimes(tmp_path):
    """The fault-free run is the first, so the run with the delay is one that fails."""
    (work := tmp_path / "work").mkdir()
    case = case_of(
        "every_other_run", tmp_path / "out", env={"STATE": str(work)}, sandbox={"write": [str(work)]}
    )
    assert shrunk(case, Fault(do="delay", rank=0, at="start", duration=0.01), at="start").faults == ()


@pytest.mark.slow
def test_delays_bring_out_a_race_which_is_confirmed_warm_and_cold(tmp_path):
    (failure,) = hunted(case_of("race", tmp_path), "delay", "point:load", runs=8, confirm=True).bugs
    (fault,) = load(failure.reproducer)[0].faults
    assert (fault.do, fault.rank, fault.at) == ("delay", (0,), "point:load")
    assert (failure.rate.always_failed, failure.cold) == (True, True)
    assert "runs failed: 100%" in failure.reproducer.read_text()


def test_a_flakiness_hunt_keeps_the_scenarios_own_fault(tmp_path):
    kill = {"do": "kill", "rank": 1, "at": "all_reduce", "nth": 2}
    case = case_of("healthy", tmp_path, faults=[kill], expect={"ranks": {"survivors": {"exit": 1}}})
    hunt = hunted(case, "delay", "start", runs=2)
    assert (hunt.counts, hunt.job.fault_free.ranks[1].signal) == ({"pass": 2}, "SIGKILL")


def test_a_seed_fixes_the_schedules_and_they_soon_cover_every_line():
    arrivals = [
        Arrival(RankKey(rank), "all_reduce", n, "loop", n) for rank in range(4) for n in range(1, 500)
    ]
    arrivals += [Arrival(RankKey(rank), "barrier", 1, "end", 500) for rank in range(4)]

    def first(seed):
        schedules = iter(Schedules(arrivals, Scope(("kill", "delay")), 0.1, seed))
        return [next(schedules) for _ in range(8)]

    assert first(1) == first(1) != first(2)
    assert any(faults[-1].do == "kill" and faults[-1].at == "barrier" for faults in first(1))


@pytest.mark.parametrize(
    "damage",
    [
        b"\xff\x00",
        b"[]",
        b'{"version": 2, "faults": [], "ranks": null}',
        b'{"version": 1, "faults": ["{do: dance}"], "ranks": null}',
        b'{"version": 1, "faults": [7], "ranks": null}',
    ],
)
def test_a_damaged_example_is_skipped_with_a_warning(tmp_path, damage):
    experiment = Experiment.of(Fault(do="kill", rank=1, at="write:a*"), ranks=2)
    (examples := Examples(tmp_path, "case")).save(experiment)
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file() and b"kill" in path.read_bytes())
    assert ([loaded.launches for loaded in examples.load()], examples.warnings) == ([experiment.launches], [])
    entry.with_name("other").write_bytes(damage)
    assert [loaded.launches for loaded in examples.load()] == [experiment.launches]
    assert "damaged or newer" in examples.warnings[0]


def test_a_database_that_cannot_be_written_gives_a_warning(tmp_path):
    (tmp_path / FOLDER).parent.write_text("a file")
    (examples := Examples(tmp_path, "case")).save(Experiment.of(Fault(do="kill", rank=1)))
    assert examples.load() == []
    assert "cannot be written" in examples.warnings[0]
