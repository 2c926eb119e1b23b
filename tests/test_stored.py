"""What users stored with a release opens, whole, in every later one. Never change the files in stored/."""

import json
import shutil

import pytest

from faultlab.history.records import recorded_failures
from faultlab.scenario import Fault, StopAfter, load
from faultlab.search.examples import FOLDER, Examples
from faultlab.search.flakes.memory import Memory
from tests.support import ROOT, faultlab

STORED = ROOT / "tests" / "stored"  # a folder for each release
RUNS = [*sorted(STORED.glob("*/run*")), *sorted(STORED.glob("*/record-*/*"))]
ON_THE_PAGE = {  # by the folder above the run's
    "record-test_broken-78e3280971aa": ("FileNotFoundError", "test_save.py"),
    "6": ("state-not-restored", "we warm up anew", "state.pt.tmp"),
    "5": ("state-not-restored", "its end was not tested", "train.py"),
    "4": ("state-not-restored", "average", "train.py"),
    "3": ("MASKED_API_KEY", "--allow-write /data", "train.py"),
    "1": ("partitioned", "step=1", "train.py"),
    "2": ("out/state.pt", "incomplete", "train.py"),
}


def test_a_scenario_with_every_key():
    case = load(STORED / "1/everything.yaml", check_files=False)[0]
    assert [fault.do for fault in case.faults][:4] == ["kill", "exit", "signal", "raise"]
    assert (case.time_limit, case.faults[0].bytes, case.env["LR"]) == (90, 1024, "0.10")
    assert case.expect.ranks[0].exit == (0, "SIGKILL")


def test_a_scenario_with_the_keys_of_the_second_release():
    (case,) = load(STORED / "2/everything.yaml", check_files=False)
    assert [fault.do for fault in case.faults][:4] == ["io_error", "preempt", "hold", "corrupt"]
    assert (case.clock, case.gpus, case.copy_exclude) == ("virtual", "simulated", ("out", "step-*.pt"))
    assert (case.expect.resumes.args, case.expect.resumes.max_lost) == (("--resume", "last"), 4)


def test_a_scenario_with_the_keys_of_the_third_release(monkeypatch):
    monkeypatch.delenv("API_KEY", raising=False)
    (case,) = load(STORED / "3/everything.yaml", check_files=False)
    assert case.confinement.write == ("/data/logs", str(STORED.resolve() / "3/shared"))
    assert case.confinement.network == ("db.example", "localhost:5432", "[::1]:80", "all")
    assert (case.has_private_copy, case.command[0][-1]) == (True, "--api-key=${env.API_KEY}")


def test_a_scenario_with_the_keys_of_the_fifth_release():
    cases = load(STORED / "5/everything.yaml", check_files=False)
    assert [case.stop_after for case in cases] == [
        StopAfter(steps=151, of_at_least=484),
        StopAfter(iterations=7),
        StopAfter(saves=3, unless_short=True),
    ]
    assert cases[0].fixed_entropy
    assert cases[0].expect.resumes.args == ("--resume", "${checkpoint}", "--first-step", "${step}")


def test_a_scenario_with_the_options_of_an_audit():
    (case,) = load(STORED / "6/faultlab.yaml", check_files=False)
    audit = case.audit
    assert (audit.resume, audit.only) == (("--resume", "${checkpoint}"), ("resume", "preempt"))
    assert (audit.saves, audit.storage, audit.scheduler, audit.budget_s) == (2, "nfs", "slurm", 600)
    assert (case.name, audit.strict, audit.jobs) == ("train", True, 2)
    entries = [(entry.code, entry.match) for entry in audit.accept]
    assert entries == [("samples", None), ("state-not-restored", "scaler")]


def test_a_reproducer_finds_its_project(tmp_path):
    (tmp_path / "train.py").touch()
    (case,) = load(shutil.copytree(STORED / "6/faults", tmp_path / "faults") / "reproducer.yaml")
    assert (case.cwd, case.faults[0].at) == (str(tmp_path), "write:state.pt")
    assert [entry.match for entry in case.expect.resumes.accept] == ["optimizer"]


def test_the_progress_of_a_flake_search():
    memory = Memory(STORED / "6")
    progress = memory.load()["test_save.py::test_sound"]
    assert (len(progress.tried), progress.pauses_left, progress.seeds_tried) == (11, 7, {(17335, 8223)})
    assert memory.warnings == []


def test_a_record_leads_a_flake_search():
    launch = recorded_failures(STORED / "6")["test_save.py::test_broken"]
    assert [rank.error.type for rank in launch.ranks if rank.rank == 1] == ["FileNotFoundError"]


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_a_run_is_judged_as_it_was_then(run, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    then = json.loads((run / "result.json").read_text())
    now = json.loads(faultlab("report", "run", "--json", cwd=tmp_path).stdout)

    def facts(result):
        findings = [[f[key] for key in ("check", "launch", "ranks", "culprits")] for f in result["findings"]]
        return result["verdict"], result["seed"], result["faults"], result["ranks"], findings

    assert facts(now) == facts(then)
    page = (tmp_path / "run" / "report.html").read_text()
    assert [text for text in ON_THE_PAGE[run.parent.name] if text not in page] == []


@pytest.mark.parametrize(("release", "case", "ranks"), [("1", "sample", 2), ("6", "handler", None)])
def test_the_hunts_examples(tmp_path, release, case, ranks):
    shutil.copytree(STORED / release / "examples", tmp_path / FOLDER)
    examples = Examples(tmp_path, case)
    (plan,) = examples.load()
    assert (plan.faults, plan.ranks) == ((Fault(do="kill", rank=1, at="barrier", nth=2),), ranks)
    assert examples.warnings == []
