import pytest

from faultlab.search.arrivals import Arrival, RankKey, Scope, arrivals_of, merged, moments
from tests.search.searching import case_of


def loop(rank, times, **keys):
    return [
        Arrival(RankKey(rank), "all_reduce", nth, "train.py:3", nth, **keys) for nth in range(1, times + 1)
    ]


def test_like_ranks_and_iterations_are_merged_and_that_is_said():
    kept, notes = merged([arrival for rank in range(8) for arrival in loop(rank, 9)])
    assert {(arrival.rank_key.rank, arrival.nth) for arrival in kept} == {
        (r, n) for r in (0, 3, 7) for n in (1, 5, 9)
    }
    assert notes == [
        "ranks 0-7 reach the same points: tried ranks 0, 3, 7",
        "all_reduce at train.py:3 is reached 9 times: tried #1, #5, #9",
    ]


@pytest.mark.parametrize("odd", [loop(2, 3), loop(2, 2, is_root=True)], ids=["longer", "root"])
def test_a_rank_that_differs_is_not_merged(odd):
    kept, _ = merged([arrival for rank in (0, 1, 3, 4, 5, 6, 7) for arrival in loop(rank, 2)] + odd)
    assert {arrival.rank_key.rank for arrival in kept} == {0, 2, 4, 7}


def test_a_functions_own_points_count_and_files_are_named_as_any_run_names_them(tmp_path):
    run = case_of("saves", tmp_path).run(survey=True)

    def points(scope):
        return [
            (arrival.at, arrival.nth) for arrival in arrivals_of(run, scope) if arrival.rank_key.rank == 1
        ]

    write = "write:state-*-*.txt"
    steps = [(write, 1), ("all_reduce", 1), (write, 2), ("all_reduce", 2)]
    assert points(Scope(("kill",))) == [("start", 1), *steps, ("exit", 1)]
    assert points(Scope(("kill",), ("init", "write:*-1-*"))) == [("init", 1), (write, 2)]


@pytest.mark.parametrize(
    ("do", "at", "expected"),
    [
        ("kill", "barrier", ("before", "after")),
        ("kill", "point:x", ("before",)),
        ("timeout", "barrier", ("before",)),
        ("timeout", "step", ()),
        ("abort", "recv", ("blocked",)),
        *((do, "send", ("before", "after")) for do in ("partition", "reset", "latency", "throttle", "delay")),
    ],
)
def test_moments(do, at, expected):
    assert moments(do, at) == expected


def test_calls_of_one_helper_are_merged_only_within_a_loop(tmp_path):
    run = case_of("shared_helper", tmp_path).run(survey=True)
    kept, _ = merged(arrivals_of(run, Scope(("kill",), ("all_reduce",))))
    assert [arrival.nth for arrival in kept if arrival.rank_key.rank == 0] == [1, 2, 3, 4, 5, 7]


def test_the_root_of_a_subgroup_is_found_by_its_rank_in_that_group(tmp_path):
    run = case_of("roots_of_subgroups", tmp_path, ranks=4).run(survey=True)
    assert {arrival.rank_key.rank for arrival in arrivals_of(run, Scope(("kill",))) if arrival.is_root} == {
        1,
        2,
    }
