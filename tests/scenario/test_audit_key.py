"""The key `audit`, and the flags that replace its values."""

import pytest

from faultlab.scenario import AuditFlags, ScenarioError, dump, load
from faultlab.scenario.launch import name_of_program
from faultlab.scenario.masking import dump_masked

WHOLE = """\
command: python train.py
cwd: .
audit:
  resume: --resume ${checkpoint}
  saves: 2
  storage: NFS
  scheduler: slurm
  only: resume, crash
  for: 2 min
  strict: yes
  jobs: 3
  accept:
    - {code: samples, reason: we shuffle anew}
    - code: state_not_restored
      match: scaler
      reason: |
        see ${issue}
        17
"""


@pytest.fixture
def loaded(tmp_path):
    def read(text, name="faultlab.yaml"):
        (tmp_path / "train.py").touch()
        (tmp_path / name).write_text(text)
        (scenario,) = load(tmp_path / name)
        return scenario

    return read


def test_every_option_is_read_and_written(loaded):
    scenario = loaded(WHOLE)
    audit = scenario.audit
    assert (audit.resume, audit.only) == (("--resume", "${checkpoint}"), ("resume", "crash"))
    assert (audit.saves, audit.storage, audit.budget_s, audit.strict, audit.jobs) == (2, "nfs", 120, True, 3)
    assert [(entry.code, entry.match, entry.reason) for entry in audit.accept] == [
        ("samples", None, "we shuffle anew"),
        ("state-not-restored", "scaler", "see ${issue} 17"),
    ]
    assert loaded(dump(scenario)) == scenario


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            "{code: sampels, reason: x}",
            "5:14: audit.accept[0].code: unknown code 'sampels'; did you mean 'sam",
        ),
        ("{code: zzz, reason: x}", "`faultlab explain` lists the codes"),
        ("{code: samples}", "5:7: audit.accept[0]: `reason` is missing"),
        ("{code: samples, reason: ' '}", "say why the finding is accepted"),
        ("samples", "write {code: samples, reason: ...}"),
        ("{code: samples, raeson: x}", "did you mean 'reason'?"),
        ("{code: samples, reason: x, match: '('}", "is not a regular expression"),
    ],
)
def test_a_bad_entry_is_located(loaded, entry, message):
    with pytest.raises(ScenarioError) as raised:
        loaded(f"command: python train.py\ncwd: .\naudit:\n  accept:\n    - {entry}\n")
    assert message in str(raised.value)


def test_a_flag_replaces_only_its_own_key(loaded):
    audit = AuditFlags.parse({"for": "10s", "strict": False, "saves": None}).apply(loaded(WHOLE)).audit
    assert (audit.budget_s, audit.strict, audit.saves, len(audit.accept)) == (10, False, 2, 2)


@pytest.mark.parametrize(
    "text", ["--resume ", "", "--load=", "--load  --x", "--load /model.pt", "--load out/ckpt-.pt", "a= b=1"]
)
def test_the_gap_that_a_shell_leaves_in_resume_is_refused(text):
    with pytest.raises(ScenarioError, match=r"--resume: .* lacks a value.*use single quotes"):
        AuditFlags.parse({"resume": text})


@pytest.mark.parametrize(
    "text", ["--resume", "--load /tmp", "--load ${checkpoint}/model.pt", "ckpt=out/ckpt-${step}.pt --a_b 1"]
)
def test_sound_arguments_to_resume_are_taken(text):
    assert AuditFlags.parse({"resume": text}).settings.resume == tuple(text.split())


def test_a_secret_in_resume_is_not_stored(loaded):
    scenario = AuditFlags.parse({"resume": "--api-key 0123456789abcdef"}).apply(loaded(WHOLE))
    assert "resume: '--api-key ${env.API_KEY}'" in dump_masked(scenario)


def test_only_the_default_file_is_named_after_its_program(loaded):
    assert (loaded(WHOLE).name, loaded(WHOLE, "nightly.yaml").name) == ("train", "nightly")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python -m pkg.train --config small.py", "pkg.train"),
        ("torchrun --nproc-per-node 2 -m pkg.train", "pkg.train"),
        ("torchrun -m --nproc-per-node 2 pkg.train", "pkg.train"),
        ("python -m torch.distributed.run --standalone -m pkg.train", "pkg.train"),
        ("python -m torch.distributed.run --standalone src/train.py -m big", "train"),
        ("python -m coverage run train.py", "train"),
        ("train.py:main", "train"),
        ("tune run recipe", "tune"),
    ],
)
def test_a_job_is_named_after_what_it_runs(command, name):
    assert name_of_program(command.split()) == name
