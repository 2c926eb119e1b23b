"""The fault-free runs that `completion` makes although nobody has asked for them."""

import pytest

from tests.support import checks_of, fault, script

SWALLOWS = """
dist.init_process_group("gloo")
try:
    for _ in range(3):
        dist.all_reduce(torch.ones(2))
    if dist.get_rank() == 0:
        {last_line}
except Exception as error:
    print(error)
dist.destroy_process_group()
"""

pytestmark = pytest.mark.slow


def run_ending_in(last_line, lab, tmp_path):
    program = script(tmp_path, SWALLOWS.format(last_line=last_line))
    return lab.run(program, faults=[fault("raise", nth=2)], check=False)


def test_a_model_that_was_never_saved_is_missed(lab, tmp_path):
    run = run_ending_in("torch.save(torch.ones(2), 'model.pt')", lab, tmp_path)
    assert (checks_of(run), run.findings[0].code) == ({"completion"}, "false-success")


def test_a_program_that_saves_nothing_passes_after_one_more_run(lab, tmp_path):
    run = run_ending_in("pass", lab, tmp_path)
    assert (run.verdict, run.judgement.notes, len(run.history.baselines)) == ("pass", (), 1)


def test_they_cannot_overwrite_the_users_model(lab, tmp_path):
    model = tmp_path / "model.pt"
    model.write_text("mine")
    run = run_ending_in(f"torch.save(torch.ones(2), {str(model)!r})", lab, tmp_path)
    assert model.read_text() == "mine"
    assert run.verdict == "pass"
    assert "completion was not checked" in run.judgement.notes[0]
