"""Keys that have no effect: a warning, and an invalid run where the case claims what it did not test."""

import pytest

import faultlab
from faultlab import Scenario
from faultlab.scenario import dump, load, warnings_of
from faultlab.scenario.base import apply
from faultlab.scenario.check_table import CHECKS
from faultlab.scenario.unused import reasons_invalid

RUN, COMMAND = "run: train.py\n", "command: python -V\n"
KILL = "faults: [{do: kill, rank: 1}]\n"


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("matrix: {ranks: [4]}", "2:10: matrix.ranks"),
        ("matrix: {world_size: [4]}", "2:10: matrix.world_size"),
        ("matrix: {ranks: [4]}\nname: on-${ranks}", "2:10: matrix.ranks"),
        ("matrix: {store: [file], trial: [1]}", "2:10: matrix.store"),
        ("matrix: {seed: [3]}", "2:10: matrix.seed"),
        ("matrix: {unblocked_within: [1s]}", "2:10: matrix.unblocked_within"),
        ("matrix: {do: [hang]}\n" + KILL, "2:10: matrix.do"),
        ("matrix: {faults: [[{do: hang, rank: 0}]]}", "2:10: matrix.faults"),
        ("matrix: {MODE: [b]}\nenv: {MODE: a}", "2:10: matrix.MODE"),
        ("expect: {ranks: {0: {exit: 0}}, ignore: outcome}", "2:22: expect.ranks[0].exit"),
        ("expect: {ranks: {all: {dump: d}}, ignore: dump}", "2:24: expect.ranks.all.dump"),
        ("expect: {unblocked_within: 0, ignore: unblock}", "2:10: expect.unblocked_within"),
        ("expect: {abort_within: 1s, ignore: abort}", "2:10: expect.abort_within"),
        ("expect: {cleanup: always, ignore: cleanup}", "2:10: expect.cleanup"),
        ("expect: {store_removed: true, ignore: leak}", "2:10: expect.store_removed"),
        ("expect: {values: {a: {}}, ignore: values}", "2:10: expect.values"),
        ("expect: {agree: a, ignore: values}", "2:10: expect.agree"),
        ("expect: {same_as_baseline: a, ignore: baseline}", "2:10: expect.same_as_baseline"),
        ("expect: {store_ops: {max: 1}, ignore: store}", "2:10: expect.store_ops"),
        ("then: [{expect: {agree: a, ignore: values}}]", "2:18: then[0].expect.agree"),
        (f"expect: {{ignore: [{', '.join(CHECKS)}]}}", "2:18: expect.ignore"),
    ],
)
def test_a_claim_that_is_not_tested_also_holds_for_the_stored_case(one, write, text, place):
    case = one(RUN + text)
    assert f"case.yaml:{place}: " in str(warnings_of(case)[0])
    (stored,) = load(write(dump(case.replace(seed=1)), "stored.yaml"))
    assert (stored.name, len(reasons_invalid(case))) == (case.name, 1)
    assert reasons_invalid(stored) == reasons_invalid(case)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (RUN + "matrix: {trial: [1]}", "matrix.trial"),
        (RUN + "matrix: {run: [1]}", "matrix.run"),
        (RUN + "matrix: {ranks: [2]}", "matrix.ranks"),
        (RUN + "matrix: {store: [s3]}", "matrix.store"),
        (RUN + KILL + "matrix: {do: [kill]}", "matrix.do"),
        (RUN + "preload: [json]\nstart_method: cold", "preload"),
        (COMMAND + "preload: [json]", "preload"),
        (COMMAND + "store: external", "store"),
        (RUN + "then: [{tags: [a]}]", "then[0].tags"),
        (RUN + "faults: [{do: exit, rank: 0, cleanup: false, grace: 1s}]", "faults[0].grace"),
        (RUN + "faults: [{do: kill, rank: 0, at: step, times: 2}]", "faults[0].times"),
        (RUN + "expect: {leak_grace: 1s, ignore: leak}", "expect.leak_grace"),
        (RUN + "expect: {ranks: {all: &a {exit: 0}, victims: *a, survivors: *a}}", "expect.ranks.all.exit"),
        (RUN + "known_bug: {fails: unblock}", "known_bug.fails"),
    ],
)
def test_only_a_warning(one, text, key):
    case = one(text)
    (warning,) = warnings_of(case)
    assert (warning.message.partition(":")[0], bool(warning.line), reasons_invalid(case)) == (key, True, [])


@pytest.mark.parametrize(
    "text",
    [
        RUN + "matrix: {ranks: [4]}\nranks: ${ranks}",
        "run: train.py --store ${store} ${more}\nmatrix: {store: [file], more: [[a, b]]}",
        RUN + "matrix: {who: [1]}\nexpect: {ranks: {'${who}': {exit: 0}}}",
        RUN + "expect: {ranks: {0: {dump: d}}, ignore: [outcome, cleanup, leak], store_removed: false}",
        RUN + "preload: [json]\nthen: [{command: python -V}]",
        COMMAND + "preload: [json]\nthen: [{run: train.py}]",
        COMMAND + "faults: [{do: kill, rank: 0, at: step, times: 2}]",
    ],
)
def test_no_warning(one, text):
    assert warnings_of(one(text)) == []


def test_an_unused_number_of_ranks_is_asked_of_a_command(one):
    assert one(COMMAND + "matrix: {ranks: [4]}").given_keys()["ranks"] == 4


def test_the_verdict_and_the_warning_of_a_run(tmp_path, capsys):
    run = faultlab.run(lambda: None, ranks=1, matrix={"ranks": [4]}, check=False, out=tmp_path)
    assert (run.verdict, run.reasons[0] in capsys.readouterr().err) == ("invalid", True)


def test_a_typo_in_a_rule_is_not_taken_for_a_reported_key():
    with pytest.raises(AttributeError, match="rnaks"):
        list(apply(Scenario(), lambda scenario: scenario.rnaks))
    with pytest.raises(AttributeError, match="ranks"):
        list(apply(Scenario(), lambda scenario: scenario.run.ranks))
