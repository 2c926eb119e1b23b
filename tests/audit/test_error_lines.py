"""The line to change for a rank's exception, where that rank is not simply the culprit."""

from types import SimpleNamespace

import pytest

from faultlab.audit import symptoms
from faultlab.audit.questions.preempt import failed_in_handlers_save
from faultlab.report.audits import site_of
from tests.checks.judging import KILL, judged, only, under_torchrun
from tests.checks.training import TrainingStory


@pytest.mark.parametrize(("error", "sites"), [("AttributeError", ["train.py:31"]), ("ValueError", [])])
def test_a_broken_handler_keeps_its_line_if_the_launcher_then_ends_the_rank(error, sites):
    story, launcher = under_torchrun()
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    story.emit("signal", launcher, target=0, signal="SIGTERM")
    story.crash(0, error, code=None, signal="SIGTERM")
    story.exit(launcher, 1)
    run = SimpleNamespace(findings=judged(story, KILL, command="x").findings, history=story.history())
    assert [site_of(symptom) for symptom in symptoms.broken_handlers(run)] == sites


@pytest.mark.parametrize(("moved", "line"), [("staging", 22), ("other", None)])
def test_a_rename_that_takes_a_folder_away_from_a_peer_is_blamed(moved, line):
    story = TrainingStory()
    story.done(0, f"rename:{moved}", to="final", line=22)
    write = story.done(1, "write:staging/rng.pt", mode="truncate", line=31)
    story.emit("file_failed", 1, call=write.n, error="ENOENT")
    story.crash(1, "FileNotFoundError")
    site = only(judged(story), "outcome").site
    assert (site and site.line) == line


@pytest.mark.parametrize("inside", [{"handler": "SIGTERM"}, {}])
def test_a_save_that_fails_in_a_handler_with_collectives_is_that_handlers_bug(inside):
    story = TrainingStory()
    story.collective("barrier", **inside)
    rename = story.done(0, "rename:staging", to="final", line=31, **inside)
    story.emit("file_failed", 0, call=rename.n, error="ENOTEMPTY")
    story.crash(0, "OSError")
    rank = story.launch().ranks[0]
    assert failed_in_handlers_save(rank, rank.error) == bool(inside)
