"""What users stored with a release opens, whole, in every later one. Never change the files in stored/."""

import json
import shutil

import pytest

from faultlab.scenario import Fault, load
from faultlab.search.examples import FOLDER, Examples
from tests.support import ROOT, faultlab

VERSIONS = sorted((ROOT / "tests" / "stored").iterdir())
RUNS = [run for version in VERSIONS for run in sorted(version.glob("run*"))]
each_version = pytest.mark.parametrize("stored", VERSIONS, ids=lambda folder: folder.name)


@each_version
def test_a_scenario_with_every_key(stored):
    case = load(stored / "everything.yaml", check_files=False)[0]
    assert [fault.do for fault in case.faults][:4] == ["kill", "exit", "signal", "raise"]
    assert (case.time_limit, case.faults[0].bytes, case.env["LR"]) == (90, 1024, "0.10")
    assert case.expect.ranks[0].exit == (0, "SIGKILL")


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
    assert [text for text in ("partitioned", "step=1", "train.py") if text not in page] == []


@each_version
def test_the_hunts_examples(stored, tmp_path):
    shutil.copytree(stored / "examples", tmp_path / FOLDER)
    examples = Examples(tmp_path, "sample")
    (plan,) = examples.load()
    assert (plan.faults, plan.ranks) == ((Fault(do="kill", rank=1, at="barrier", nth=2),), 2)
    assert examples.warnings == []
