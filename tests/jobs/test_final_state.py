"""The checks `resume`, `completion`, `divergence` and `finite`, on real ranks."""

import importlib.util
import json

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from faultlab import Scenario, ScenarioError, load
from faultlab.checks import judge
from faultlab.checks.final_state import NOTHING_TO_RESUME, RELAUNCH_SKIPPED
from faultlab.history import reader
from faultlab.report.terminal.run_report import describe
from faultlab.runner.case import Case
from faultlab.training.model import Training
from faultlab.training.reference import NOT_COMPARABLE, reference_of
from tests.jobs.helpers import PROGRAMS
from tests.support import ROOT, checks_of, fault

KILL = fault("kill", at="step", nth=4)
slow = pytest.mark.slow
# A variable with a placeholder is set after the fork, so it needs no warm parent of its own.
ON = "${workdir}"


def bug_env(name):
    return {"BUG": f"{name}:{ON}"}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


def case_of(out, program, **keys):
    return Case(Scenario(run=f"{PROGRAMS}/{program}", **keys), out=out)


def varied(case, *faults, env=None, **expect):
    return case.run(
        variant=case.scenario.replace(faults=faults, env=case.scenario.env | (env or {}), expect=expect)
    )


def passed(run):
    assert (run.verdict, run.findings, run.reasons) == ("pass", (), ())
    return run.to_json()


@pytest.fixture(scope="module")
def trainer(out):
    """Return a case whose bugs show only in a relaunch, so one pair of fault-free runs serves them all."""
    return case_of(out, "resuming.py:train", preload="torch._dynamo")


FLAWS = {
    "overwrites": (
        fault("kill", 0, "write:*.bin", nth=3, bytes=100),
        {"resumes": {"max_lost": 2}},
        ("resume", (0,), "left sum.bin incomplete"),
    ),
    "trusts_newest_folder": (
        fault("kill", 0, "write:*/step.json", nth=2),
        {"resumes": True},
        ("resume", (0,), "so at-2/step.json was never written"),
    ),
    "prunes_early": (
        fault("kill", 1, "write:3-1.pt"),
        {"resumes": {"max_lost": 1}},
        ("resume", (0,), "started over, and repeated 3 steps"),
    ),
    "shares_generator": (
        fault("kill", nth=3),
        {"resumes": True},
        ("resume", (1,), "gave rank 1 the random state of rank 0"),
    ),
    "drops_save_error": (
        fault("io_error", at="write:last-1.pt", bytes=100),
        {"complete_on_success": True},
        ("completion", (1,), "last-1.pt is incomplete"),
    ),
    "swallows_errors": (
        fault("raise", "all", nth=3),
        {"complete_on_success": True},
        ("completion", (0, 1), "did 2 steps, and not 4"),
    ),
    "loses_workers": (
        fault("preempt", nth=2),
        {"ranks": {"all": {"exit": 0, "files": "notice.pt"}}},
        ("outcome", (1,), "is killed by signal: Terminated"),
    ),
    "renames_early": (
        fault("hold", at="write:open/1.pt"),
        {},
        ("outcome", (0,), "rank 0 renamed open to closed"),
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("overwrites", "swallows_errors") else slow) for name in FLAWS],
)
def test_a_flaw_in_saving_is_found_and_its_repair_passes(out, name):
    injected, expect, (check, culprits, text) = FLAWS[name]
    first = varied(case_of(out, f"saving.py:{name}"), injected, **expect).findings[0]
    assert (first.check, first.culprits) == (check, culprits)
    assert text in first.message
    assert first.hint or check == "completion"
    passed(varied(case_of(out, f"saving.py:{name}", env={"FIXED": ON}), injected, **expect))


@slow
def test_one_bug_has_one_signature_wherever_the_kill_falls(out):
    case = case_of(out, "saving.py:trusts_newest_folder")
    kills = [fault("kill", 0, "write:at-2/sum.pt", **keys) for keys in ({}, {"bytes": 0}, {"bytes": 300})]
    kills.append(fault("kill", 0, "write:at-3/step.json", when="after"))
    signatures = {varied(case, kill, resumes=True).findings[0].signature for kill in kills}
    assert signatures == {"resume|||incomplete save"}


def test_an_exact_resume_passes_with_its_cost(trainer):
    run = varied(trainer, KILL, resumes={"max_lost": 1}, replicas_agree=True, finite=True)
    figures = passed(run)["recovery"]
    assert (figures["steps_lost"], figures["resumed_from"]) == (1, 2)
    assert 0 < figures["seconds"] < run.seconds
    assert (
        "resumed after step 2, 1 step lost" in describe(run.scenario, run.history, run.judgement, None).plain
    )
    [stored] = load(run.dir / "scenario.yaml")
    assert judge(stored, reader.read(run.dir)).recovery == run.judgement.recovery

    reference = reference_of(run.history)
    assert [save.step for save in reference.first.saves] == [2, 4, 6]
    assert sorted(file.path for file in reference.first.final_state.checkpoint) == [
        f"checkpoint-6/{name}" for name in ("progress.json", "rng-0.pt", "rng-1.pt", "state.pt")
    ]
    assert Training(run.history.launches, reference.first).loads


@slow
@pytest.mark.parametrize(
    ("bug", "code", "text", "step"),
    [
        ("optimizer", "state-not-restored", "without restoring its optimizer state", 3),
        ("weights", "state-not-restored", "without restoring its weights", 3),
        ("scheduler", "learning-rate", "without restoring its scheduler state", 4),
        ("random", "random-state", "without restoring its random state", 3),
    ],
)
def test_what_was_not_restored_is_named(trainer, bug, code, text, step):
    judgement = varied(trainer, KILL, resumes={"env": bug_env(bug)}).judgement
    [finding] = (*judgement.findings, *judgement.warnings)
    assert (finding.code, finding.severity) == (code, "warning" if bug == "random" else "failure")
    assert f"resumed after step 2 {text};" in finding.message
    assert f"Sequential.0.weight on rank 0 first differs after step {step}" in finding.message
    assert any("read checkpoint-2/state.pt: rank 0 wrote staging/state.pt" in line for line in finding.detail)


@slow
def test_data_that_begins_again_is_named_by_its_samples(trainer):
    [finding] = varied(trainer, KILL, resumes={"env": bug_env("data")}).findings
    assert finding.code == "samples"
    assert "again" in finding.message


@slow
def test_a_sound_job_never_loses_more_than_its_interval(trainer):
    kills = [fault("kill", 1, "step", nth=nth, when="after") for nth in (1, 6)]
    kills += [fault("kill", 1, "write:staging/rng-*", nth=3, bytes=10), fault("kill", 0, "exit")]
    kills += [fault("kill", 0, "remove:*", nth=2)]
    for kill in kills:
        passed(varied(trainer, kill, resumes={"max_lost": 2}))


@slow
def test_an_unseeded_job_is_held_to_its_steps_and_its_own_state(out):
    case = case_of(out, "resuming.py:train", preload="torch._dynamo", env={"UNSEEDED": ON})
    assert (
        "fault-free runs differ in them: the weights" in passed(varied(case, KILL, resumes=True))["notes"][0]
    )
    for bug, text in [("optimizer", "its optimizer state"), ("skips a step", "did 5 steps, and not 6")]:
        assert text in varied(case, KILL, resumes={"env": bug_env(bug)}).findings[0].message


@slow
def test_rounding_after_a_resume_with_three_ranks_is_no_failure(out):
    case = case_of(out, "resuming.py:train", preload="torch._dynamo", ranks=3)
    passed(varied(case, KILL, resumes=True))
    [warning] = varied(case, KILL, resumes={"env": bug_env("random")}).judgement.warnings
    assert warning.code == "random-state"


@slow
def test_a_job_that_saves_and_exits_0_is_unfinished(trainer):
    run = varied(trainer, fault("preempt", "all", "step", nth=3), resumes={"max_lost": 0})
    assert passed(run)["recovery"]["resumed_from"] in (3, 4)
    assert len(run.history.launches) == 2


@slow
def test_a_relaunch_that_did_not_happen_is_not_tested(trainer):
    seen = []
    variant = trainer.scenario.replace(faults=[KILL], expect={"resumes": True})
    run = trainer.run(
        variant=variant,
        before_relaunch=lambda files, launch: seen.extend(
            file for file in files if file.name.startswith("check") and "/" not in file.name
        ),
    )
    assert (run.reasons, [path.name for path in seen]) == ((RELAUNCH_SKIPPED.message,), ["checkpoint-2"])
    assert varied(trainer, resumes=True).reasons == (NOTHING_TO_RESUME.message,)


@slow
def test_a_finished_job_can_be_launched_again(trainer):
    passed(trainer.run(variant=trainer.scenario.replace(then=[{"expect": {"complete_on_success": True}}])))


@slow
def test_arguments_are_added_to_the_relaunch(out):
    case = case_of(out, "resuming.py", preload="torch._dynamo")
    passed(varied(case, KILL, resumes={"args": "--resume", "max_lost": 1}))


@slow
def test_a_checkpoint_that_the_runs_share_is_not_tested(out, tmp_path):
    case = case_of(out, "saving.py:overwrites", cwd=tmp_path, env={"FIXED": ON})
    assert "keep checkpoints in ${workdir}" in varied(case, fault("kill", nth=3), resumes=True).reasons[0]


@slow
@pytest.mark.parametrize(("flag", "checks"), [("", set()), ("--forget-optimizer", {"resume"})])
def test_a_restart_counts_as_the_relaunch(out, flag, checks):
    [scenario] = load(ROOT / "scenarios/stacks/ddp/kill.yaml")
    command = [*scenario.command[0], *flag.split()]
    run = Case(scenario.replace(command=[command], expect={"resumes": {"max_lost": 1}}), out=out).run()
    assert (checks_of(run), run.reasons, len(run.history.launches)) == (checks, (), 1)
    assert run.to_json()["recovery"]["resumed_from"] in (3, 4)  # rank 0 may be in time to save


@slow
def test_a_sharded_job_is_compared_by_its_shards_and_its_distributed_checkpoint(out):
    scenario = Scenario(run=f"{ROOT}/scenarios/stacks/fsdp2/train.py", preload="torch._dynamo")
    run = varied(
        Case(scenario, out=out), fault("kill", at="step", nth=3), resumes={"max_lost": 1}, finite=True
    )
    assert "notes" not in passed(run)
    files = {file.name: file for file in reference_of(run.history).first.final_state.checkpoint}
    assert {"model.0.weight", "model.0.weight from [16, 0]"} <= files[".metadata"].content.tensors.keys()


@slow
def test_what_goes_wrong_under_hugging_faces_trainer_is_told_apart(out):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    case = case_of(out, "trainer.py", preload=["torch._dynamo", "transformers"], time_limit=200)
    passed(varied(case, KILL, resumes={"max_lost": 2}, replicas_agree=True, finite=True))
    kills = {
        "lacks rng_state_1.pth; the relaunch resumed": fault("kill", 1, "write:*/rng_state_1.pth", nth=2),
        "lacks model.safetensors": fault("kill", 0, "write:*/model.safetensors", nth=2, bytes="1KB"),
        "it took 1 more step": fault("kill", 0, "exit"),
    }
    findings = {text: varied(case, kill, resumes=True).findings[0] for text, kill in kills.items()}
    assert [text for text, finding in findings.items() if text not in finding.message] == []
    assert len({finding.signature for finding in findings.values()}) == 2  # Both torn saves are one bug.
    assert "(transformers, trainer.py:" in findings["lacks model.safetensors"].message


@slow
@pytest.mark.parametrize(("name", "verdict"), [("pipeline", "fail"), ("text", "invalid")])
def test_a_job_with_little_to_observe_is_not_passed_for_that(out, name, verdict):
    case, kill = case_of(out, f"saving.py:{name}"), fault("kill", 0, "write:next", nth=3)
    assert passed(varied(case, kill, resumes={"max_lost": 1}))["recovery"]["resumed_from"] > 0
    assert varied(case, kill, resumes={"env": {"FORGETS": ON}}).verdict == verdict


def test_a_job_with_nothing_to_compare_is_not_tested(lab):
    run = lab.run(
        lambda: None,
        expect={"complete_on_success": True, "finite": True, "replicas_agree": True},
        check=False,
    )
    assert [reason.split(":")[0] for reason in run.reasons] == [
        "`replicas_agree` was not tested",
        "`finite` was not tested",
        NOT_COMPARABLE,
    ]


@slow
def test_replicas_that_drift_apart_are_found(trainer):
    [finding] = varied(trainer, env=bug_env("bypass"), replicas_agree=True).findings
    assert "from step 1 on: Sequential.0.weight" in finding.message
    assert "not its `.module`" in finding.hint
    assert finding.site


@slow
@pytest.mark.parametrize(("drift", "verdict"), [(0, "pass"), (1, "fail")])
def test_replicas_that_no_optimizer_updates_are_compared_at_the_end(lab, drift, verdict):
    def by_hand():
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        model.module.bias.data += drift * dist.get_rank()

    run = lab.run(by_hand, expect={"replicas_agree": True}, preload="torch._dynamo", check=False)
    assert run.verdict == verdict


@pytest.mark.parametrize(("value", "verdict"), [("nan", "fail"), pytest.param("-inf", "pass", marks=slow)])
def test_a_saved_nan_is_found(lab, value, verdict):
    def saves():
        torch.save({"x": torch.tensor([1, float(value)]), "best": float("inf")}, f"{dist.get_rank()}.pt")

    assert lab.run(saves, expect={"finite": True}, check=False).verdict == verdict


@slow
def test_final_weights_that_overflowed_are_found(lab):
    def overflows():
        optimizer = torch.optim.SGD([weight := torch.nn.Parameter(torch.ones(2))], lr=1)
        for gradient in (1.0, float("inf") if dist.get_rank() else 1.0):
            weight.grad = torch.full((2,), gradient)
            optimizer.step()

    [finding] = lab.run(overflows, expect={"finite": True}, preload="torch._dynamo", check=False).findings
    assert (finding.culprits, finding.detail) == (
        (1,),
        ("parameter 0 on rank 1 was the first, after its step 2",),
    )


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ("expect: {resumes: maybe}", "expected true, false or keys"),
        ("expect: {resumes: {max_lose: 1}}", "did you mean 'max_lost'"),
        ("expect: {resumes: {args: --resume}}", "a function takes no arguments"),
        ("expect: {resumes: true}\nthen: [{}]", "none can follow it"),
        ("resumes: true", "it belongs under `expect`"),
    ],
)
def test_bad_keys_are_located(tmp_path, keys, text):
    (path := tmp_path / "bad.yaml").write_text(
        f"run: {json.dumps(f'{PROGRAMS}/saving.py:overwrites')}\n{keys}\n"
    )
    with pytest.raises(ScenarioError, match=f"bad.yaml:2.*{text}"):
        load(path)


def test_placeholders_reach_the_relaunch(tmp_path):
    resumes = "{args: '--from ${workdir}/a \"b c\"', env: {OUT: '${workdir}'}}"
    (path := tmp_path / "good.yaml").write_text(f"command: python -V\nexpect: {{resumes: {resumes}}}\n")
    relaunch = load(path)[0].launches()[1]
    assert (relaunch.command[0][2:], relaunch.env) == (
        ("--from", "${workdir}/a", "b c"),
        {"OUT": "${workdir}"},
    )
