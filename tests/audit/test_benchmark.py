"""The planted-bug benchmark counts a finding as right only if it is."""

import re

import pytest

from benchmarks.audit import Audited, Score, accuracy_rows
from benchmarks.planted_bugs import BUGS, FINETUNER, TRAINER

NAMED = {bug.name: bug for bug in BUGS}


def line(program, mark):
    return f"train.py:{min(program.marks()[mark])}"


def scored(name, *findings, answer="fail"):
    bug = NAMED[name]
    findings = [{"code": bug.code, "site": None, "shown": "", **finding} for finding in findings]
    return Score(bug, Audited(1.0, 1.0, {"questions": {bug.question: answer}}, findings, True))


@pytest.mark.parametrize("program", [TRAINER, FINETUNER], ids=["trainer", "finetuner"])
def test_the_list_of_bugs_agrees_with_the_program_and_its_marks(program):
    bugs = [bug for bug in BUGS if bug.program == program]
    names, marked = {bug.name for bug in bugs}, set(program.marks())
    assert set(re.findall(r'BUG [=!]= "(\w+)"', program.source.read_text())) == names
    assert marked - names == {"save", "load"}
    assert all(bug.is_omission or bug.name in marked for bug in bugs)


def test_only_a_marked_line_is_right():
    cast, load = line(FINETUNER, "moments_saved_as_half"), line(FINETUNER, "load")
    assert not scored("moments_saved_as_half", {"site": cast}).shortcomings()
    assert scored("moments_saved_as_half", {"site": load, "shown": cast}).blames_wrong_line
    silent = scored("moments_saved_as_half", {"shown": f"{line(FINETUNER, 'save')} {load}"})
    assert not silent.has_right_line
    assert not silent.blames_wrong_line


def test_an_omission_needs_the_save_and_the_load_and_no_blame():
    save, load = line(TRAINER, "save"), line(TRAINER, "load")
    assert scored("optimizer_not_loaded", {"shown": f"{save} {load}"}).has_right_line
    assert not scored("optimizer_not_loaded", {"shown": load}).has_right_line
    assert not scored("optimizer_not_loaded", {"shown": f"{save} {load}", "site": load}).has_right_line


def test_a_right_finding_does_not_make_up_for_a_wrong_one_before_it():
    one = scored("saves_in_place", {"code": "samples"}, {"site": line(TRAINER, "saves_in_place")})
    assert one.is_found
    assert not any((one.has_right_code, one.has_right_line, one.is_single))


def test_a_missed_bug_counts_against_the_code_and_the_line():
    right = scored("saves_in_place", {"site": line(TRAINER, "saves_in_place")})
    rows = accuracy_rows([right, scored("newest_by_name", {}, answer="warning")])
    assert [row.measured for row in rows if not row.met] == ["1 of 2"] * 4
