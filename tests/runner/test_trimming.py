"""What is kept of a job's output does not grow with the number of its runs."""

import pytest

from faultlab.history import reader
from faultlab.history.output import Output
from faultlab.runner.case import Case, judged
from faultlab.runner.redaction import PAGE_BYTES, RESULT_BYTES
from faultlab.scenario import Scenario
from tests.support import faultlab as command
from tests.support import script

NOISE = "x" * 99 + "\n"
JOB = """
print("loss=1\\nloss=2\\nready on", RANK)
sys.stdout.write(("x" * 99 + "\\n") * 20000)
print("done")
dist.init_process_group("gloo")
for step in range(2):
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


def test_a_passing_run_is_trimmed_and_judged_alike_and_baselines_are_stored_once(tmp_path):
    ranks = {"all": {"output": "^ready on ${rank}$"}}
    expect = {"ranks": ranks, "values": {"loss": {"equals": 2}}, "same_as_baseline": "loss"}
    scenario = Scenario(run=[script(tmp_path, JOB)], values={"loss": r"loss=(\d)"}, expect=expect)
    case = Case(scenario, out=tmp_path)
    passed = case.run()
    failed = case.run(variant=scenario.replace(expect=expect | {"values": {"loss": {"equals": 3}}}))
    assert (passed.verdict, failed.verdict) == ("pass", "fail")
    assert (failed.dir / "rank-0.stdout").stat().st_size > 2_000_000
    assert (passed.dir / "rank-0.stdout").stat().st_size < RESULT_BYTES + 200
    assert passed.ranks[0].output == failed.ranks[0].output
    again = judged(scenario, reader.read(passed.dir), passed.dir, 0, 0)
    assert (again.verdict, again.ranks[1].values["loss"]) == ("pass", 2)
    first, second = (run.dir / "baseline-1" / "rank-0.stdout" for run in (passed, failed))
    assert first.samefile(second)
    assert first.stat().st_size < PAGE_BYTES + 200


def test_trimming_twice_keeps_the_last_matches_in_order_and_counts_all_that_is_gone(tmp_path):
    (path := tmp_path / "stdout").write_text("a=1 b=1\n" + NOISE * 2000 + "b=2\n" + NOISE * 4000)
    output, patterns = Output(path), [r"b=(\d)", r"a=(\d)", "absent"]
    before = output.tails(1000)
    output.trim(200_000, patterns)
    output.trim(1000, patterns)
    assert path.stat().st_size < 1100
    assert (output.last_match(patterns[0])[1], output.last_match(patterns[1])[1]) == ("2", "1")
    assert output.tails(1000) == before


@pytest.mark.parametrize("pattern", [r"(\d+) bytes", r"\Afirst"])
def test_a_stream_stays_whole_if_a_pattern_would_find_something_else(tmp_path, pattern):
    (path := tmp_path / "stdout").write_text(text := "first\n" + NOISE * 2000)
    Output(path).trim(1000, [pattern])
    assert path.read_text() == text


@pytest.mark.slow
def test_an_audit_keeps_only_the_end_of_each_sound_runs_output(tmp_path):
    script(tmp_path, JOB, "train.py")
    assert command("audit", "--only", "clean,crash", "--", "train.py", cwd=tmp_path).returncode == 0
    sizes = [path.stat().st_size for path in tmp_path.rglob("rank-0.stdout")]
    assert len(sizes) > 3
    assert max(sizes) < PAGE_BYTES + 200
