"""Where the sandbox is on, its flags, and how each front end tells of a refusal."""

import json
import shlex

import pytest

from faultlab.sandbox.harness import runs
from faultlab.scenario import Sandbox, load
from tests.support import script

# The path is written in the code, so no private copy can stand in for it.
JOB = """
dist.init_process_group("gloo")
open("last.pt", "w").close()
for step in range(3):
    try:
        dist.all_reduce(torch.ones(1))
    except RuntimeError:
        raise KeyError("in the handler") from None
try:
    open({path!r}, "a").close()
except OSError:
    if "--insist" in sys.argv:
        raise
dist.destroy_process_group()
"""
SWEEP = ("sweep", "--do", "delay", "--at", "all_reduce")


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    return folder / "log"


@pytest.fixture
def project(tmp_path, outside, typed, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    script(folder, JOB.format(path=str(outside)), "train.py")
    (folder / "last.pt").write_text("real")
    (folder / "job.yaml").write_text("run: train.py --insist\ncwd: .\n")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("command", ["run", "points", "sweep", "hunt", "audit"])
def test_a_bad_exception_is_bad_input(project, typed, command):
    code, _, errors = typed(command, "--allow-network", "https://db.example", str(project / "job.yaml"))
    assert (code, errors.startswith("--allow-network: 'https://db.example' is a URL")) == (2, True)


def test_a_program_on_the_command_line_is_confined_and_told_how_to_allow_a_write(project, outside, typed):
    code, out, errors = typed("run", "-v", "--json", "--", "train.py")
    assert (code, outside.exists()) == (0, False)
    assert f"--allow-write {outside.parent}" in json.loads(out)["notes"][0]
    assert (f"--allow-write {outside.parent}" in errors, "private copy of" in errors) == (True, True)

    code, out, _ = typed("run", "--json", "--", "train.py", "--insist")
    refused = json.loads(out)
    assert (code, refused["findings"], refused["reasons"]) == (3, [], [refused["refusal"]])
    code, out, _ = typed("report", "--json", refused["dir"])
    assert (code, json.loads(out)["refusal"]) == (3, refused["refusal"])

    code, out, errors = typed("run", "-v", "--allow-write", "../outside", "--", "train.py", "--insist")
    assert (code, outside.exists(), errors, "private copy of" in out) == (0, True, "", True)
    assert (project / "last.pt").read_text() == "real"


@pytest.mark.slow
def test_a_scenario_file_that_is_simply_run_works_in_its_own_folder(project, outside, typed):
    assert typed("run", "job.yaml")[0] == 0
    assert (outside.exists(), (project / "last.pt").read_text()) == (True, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [("points",), SWEEP, ("hunt", "--runs", "1"), ("audit",)], ids=lambda w: w[0]
)
def test_a_refusal_stops_a_search_and_is_not_the_jobs_bug(project, outside, typed, words):
    program = ("--", "train.py", "--insist") if words == ("points",) else ("job.yaml",)
    code, out, errors = typed(*words, *program)
    assert (code, outside.exists()) == (3, False), out
    assert f"--allow-write {outside.parent}" in errors
    assert list(project.rglob("failure-*.yaml")) + list(project.rglob("warning-*.yaml")) == []
    assert (project / "last.pt").read_text() == "real"


@pytest.mark.slow
@pytest.mark.parametrize(("words", "page"), [(SWEEP, "map"), (("audit", "--only", "clean"), "page")])
def test_a_survived_refusal_is_in_the_json_and_on_the_page(project, outside, typed, words, page):
    code, out, _ = typed(*words, "--json", "--", "train.py")
    (case,) = json.loads(out.splitlines()[-1])["cases"]
    assert (code, f"--allow-write {outside.parent}" in case["notes"][0]) == (0, True)
    assert f"--allow-write {outside.parent}" in (project / case[page]).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("is_off", [False, True])
def test_a_reproducer_has_the_sandbox_of_its_search(project, outside, typed, is_off):
    flags = ["--no-sandbox"] if is_off else ["--allow-write", "../outside"]
    code, _, _ = typed("hunt", "--do", "kill", "--at", "all_reduce", "--runs", "2", *flags, "job.yaml")
    (reproducer,) = load(next(project.rglob("failure-1.yaml")))
    assert reproducer.sandbox == (False if is_off else Sandbox(write=[outside.parent]))
    assert (code, outside.exists(), reproducer.copy_cwd) == (1, True, True)
    assert (project / "last.pt").read_text() == "real"


@pytest.mark.parametrize("words", [SWEEP, ("hunt",), ("audit",)], ids=lambda words: words[0])
def test_a_search_stops_where_the_kernel_has_no_sandbox(project, typed, monkeypatch, words):
    monkeypatch.setattr(runs, "_kernel", {"no_filter": "made up for this test"})
    code, out, _ = typed(*words, "job.yaml")
    assert (code, "--no-sandbox" in out) == (4, True)
    assert len(list(project.rglob("result.json"))) == 1


@pytest.mark.parametrize("option", ["--fault-flakes=1h", "--fault-inject={do: kill, rank: 0}"])
def test_so_does_the_run_of_an_existing_test(pytester, monkeypatch, option):
    monkeypatch.setattr(runs, "_kernel", {"no_filter": "made up for this test"})
    pytester.makepyfile(test_it="def test_it(): pass")
    result = pytester.runpytest_inprocess("-p", "no:hypothesispytest", option)
    result.assert_outcomes(failed=1)
    assert "--fault-no-sandbox" in result.stdout.str()


EXISTING = """
import pathlib, pytest, torch.distributed as dist, torch.multiprocessing as mp

def rank(number, store):
    dist.init_process_group("gloo", init_method=f"file://{{store}}", rank=number, world_size=2)
    dist.barrier()
    dist.destroy_process_group()

def test_existing(tmp_path):
    mp.start_processes(rank, args=(tmp_path / "store",), nprocs=2, start_method="fork")
    pathlib.Path(__file__).with_name("last.pt").write_text("")
    open({path!r}, "a").close()

@pytest.mark.faultlab
def test_marked(tmp_path):
    (tmp_path / "own").touch()
    dist.barrier()
    open({path!r}, "a").close()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "outcome"),
    [
        ("-k existing --fault-flakes=5min", "skipped"),
        ("-k existing --fault-flakes=5min -n1", "skipped"),
        ("-k existing --fault-inject '{do: delay, rank: 0, at: barrier, duration: 1ms}'", "failed"),
        ("-k marked --fault-sweep --fault-do=kill --fault-at=barrier -n1", "failed"),
        ("-k 'marked and clean' --fault-audit", "failed"),
    ],
)
def test_pytest_names_its_own_option_and_takes_it(pytester, tmp_path, outside, words, outcome):
    pytester.makepyfile(test_it=EXISTING.format(path=str(outside)))
    (pytester.path / "last.pt").write_text("real")
    refused = pytester.runpytest_subprocess(*shlex.split(words))
    assert (refused.parseoutcomes().get(outcome), outside.exists()) == (1, False)
    option = f"--fault-allow-write={outside.parent}"
    assert option in refused.stdout.str()
    assert "flaky" not in refused.stdout.str()
    # A search ends by itself once the test is refused, but otherwise it uses all of its time.
    allowed = pytester.runpytest_subprocess(*shlex.split(words.replace("5min", "30s")), option)
    assert (allowed.parseoutcomes().get("passed"), allowed.ret, outside.exists()) == (1, 0, True)
    assert (pytester.path / "last.pt").read_text() == "real"
