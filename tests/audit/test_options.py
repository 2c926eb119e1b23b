"""Reading a job's options, and giving them other values. Each real parser has to accept the new words."""

import json
import subprocess
import sys
import textwrap

import pytest

from faultlab.audit.options import options_of, with_values, words_for
from faultlab.runner.case import Case
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import escape, literal

# This runs the program without faultlab's harness, and without torch.
DRIVER = """
import json, runpy, sys
from faultlab.rank.recording import options
del sys.argv[0]
options.install()
guessed = list(options.scripts.guessed_options())
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as exit:
    assert not exit.code
assert "torch" not in sys.modules
print(json.dumps(options._unreported or {option["name"]: option for option in guessed}))
"""

ARGPARSE = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
train = parser.add_subparsers().add_parser("train")
train.add_argument("data")
train.add_argument("-b", "--batch-size", type=int, default=8)
train.add_argument("--resume", help="a checkpoint")
train.add_argument("--amp", action=argparse.BooleanOptionalAction, default=True)
train.add_argument("--no-save", action="store_false", dest="save")
train.add_argument("--shift", type=float, default=0)
parser.parse_args()
"""
REMAINDER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("rest", nargs=argparse.REMAINDER)
parser.parse_args()
parser.parse_args([])
"""
DATACLASSES = """
import dataclasses, pathlib, typing
@dataclasses.dataclass
class Saving:
    save_interval: typing.Optional[int] = None
    enable: bool = False
def train(
    saving: Saving = Saving(), resume: typing.Union[bool, typing.Literal["auto"], pathlib.Path] = False
): pass
"""
JSONARGPARSE = DATACLASSES + "import jsonargparse; jsonargparse.auto_cli({'train': train, 'other': train})"
TYRO = DATACLASSES.replace("bool, typing", "None, typing").replace("] = False", "] = None") + (
    "import tyro; tyro.cli(train)"
)
HYDRA = """
import hydra
from hydra.core.config_store import ConfigStore
ConfigStore.instance().store("job", {"trainer": {"steps": 9, "resume": None, "name": "${nowhere}"}})
hydra.main(None, "job", version_base=None)(lambda config: None)()
"""
TYPER = """
import typer
def train(steps: int = 9, amp: bool = True, resume: str = None): pass
typer.run(train)
"""
ARGV = 'import sys; resumes = "--from" in sys.argv'
GLOBALS = 'max_iters = 600\ninit_from = "scratch"\nexec("")'


def parsed(folder, source, words):
    (folder / "train.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-c", DRIVER, "train.py", *words]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("source", "words", "before", "after"),
    [
        (
            ARGPARSE,
            "train -b 4 --no-save -- -data",
            {"--seed": None, "--batch-size": 4, "--resume": None, "--amp": True, "--no-save": True},
            {"--seed": 1, "--batch-size": 2, "--resume": "${x}", "--amp": False, "--no-save": False}
            | {"--shift": -1e-09},
        ),
        slow(REMAINDER, "--steps=9 lr 0.1", {"--steps": 9}, {"--steps": 3}),
        slow(
            JSONARGPARSE,
            "train --saving.save_interval 9",
            {"--saving.save_interval": 9, "--saving.enable": False, "--resume": False},
            {"--saving.save_interval": None, "--saving.enable": True, "--resume": "auto"},
        ),
        slow(
            TYRO,
            "--saving.save_interval 9 --saving.enable",
            {"--saving.save-interval": 9, "--saving.enable": True, "--resume": None},
            {"--saving.save-interval": 2, "--saving.enable": False, "--resume": "a/b"},
        ),
        slow(
            HYDRA,
            "+extra=1 --config-name job",
            {"trainer.steps": 9, "trainer.resume": None, "trainer.name": "${nowhere}", "extra": 1},
            {"trainer.steps": None, "trainer.resume": "epoch=1,step=2.ckpt", "extra": 2},
        ),
        slow(TYPER, "--steps 4", {"--steps": 4, "--resume": None}, {"--steps": 2, "--amp": False}),
        slow(ARGV, "", {"--from": None}, {"--from": "a.pt"}),
        slow(GLOBALS, "--max_iters=7", {"--max_iters": 7, "--init_from": "scratch"}, {"--max_iters": 2}),
    ],
    ids=["argparse", "remainder", "jsonargparse", "tyro", "hydra", "typer", "argv", "globals"],
)
def test_a_parser_takes_the_new_values(tmp_path, source, words, before, after):
    options = parsed(tmp_path, source, words.split())
    assert {name: options[name]["value"] for name in before} == before
    assert "--help" not in options
    scenario = Scenario(name="job", command=[["true", "train.py", *words.split()]])
    values = [(options[name], escape(v) if isinstance(v, str) else v) for name, v in after.items()]
    (command,) = with_values(scenario, values)["command"]
    options = parsed(tmp_path, source, map(literal, command[2:]))
    assert {name: options[name]["value"] for name in after} == after


def test_secrets_and_the_parsers_of_libraries_are_left_out(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/helper.py").write_text(
        "import argparse; p = argparse.ArgumentParser(); p.add_argument('--helper'); p.parse_known_args()"
    )
    monkeypatch.setenv("WANDB_API_KEY", "hunter4")
    source = """
        import argparse, os, sys
        sys.path.append(os.path.abspath("site-packages"))
        import helper
        parser = argparse.ArgumentParser()
        parser.add_argument("--hf-token", default="hunter2", help="default: hunter2")
        parser.add_argument("--db", default="postgres://me:hunter3@db/runs")
        parser.add_argument("--login", default=os.environ["WANDB_API_KEY"])
        parser.add_argument("--extra")
        parser.parse_args()
    """
    options = parsed(tmp_path, source, ["--extra", "password=hunter5"])
    assert list(options) == ["--hf-token", "--db", "--login", "--extra"]
    assert "hunter" not in json.dumps(options)


STEPS = {"name": "--steps", "parser": "argparse", "kind": "int", "value": 9, "aliases": ["-m"]}


@pytest.mark.parametrize(
    ("command", "changed"),
    [
        ("bash run.sh 2 --steps 9 $${HOME}", "bash run.sh 2 $${HOME} --steps 3"),
        ("torchrun -m job.train -m 9", "torchrun -m job.train --steps 3"),
        ("python -m torch.distributed.run -m job", "python -m torch.distributed.run -m job --steps 3"),
        ("sh -c 'cd a; torchrun b.py'", "sh -c 'cd a; torchrun b.py --steps 3'"),
    ],
)
def test_the_words_of_wrappers_and_launchers_stay(command, changed):
    scenario = Scenario(name="job", command=command)
    assert scenario.replace(**with_values(scenario, [(STEPS, 3)])) == scenario.replace(command=changed)


def test_a_placeholder_stays_a_placeholder():
    resume = {"name": "a.b", "parser": "hydra", "kind": "text", "value": None}
    assert words_for(resume, "${checkpoint}") == ("a.b='${checkpoint}'",)
    assert words_for(resume, "${step}") == ("a.b=${step}",)


@pytest.mark.slow
def test_options_that_are_parsed_before_torch_is_imported_reach_the_history(tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
            import argparse
            parser = argparse.ArgumentParser()
            parser.add_argument("--steps", type=int)
            parser.parse_args()
            import torch
        """)
    )
    command = [[sys.executable, str(tmp_path / "train.py"), "--steps", "4"]]
    run = Case(Scenario(name="job", command=command), out=tmp_path / "out").run(survey=True)
    assert options_of(run) == [{"name": "--steps", "parser": "argparse", "kind": "int", "value": 4}]
