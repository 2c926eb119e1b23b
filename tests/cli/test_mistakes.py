"""A mistake on the command line is named before any run, with its remedy."""

import os

import pytest

from faultlab.audit.questions import QUESTIONS, summary_of


@pytest.fixture(autouse=True)
def _job(tmp_path):
    (tmp_path / "train.py").touch()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(
            (f"{command} python train.py", f"faultlab {command} -- python train.py")
            for command in ("audit", "run", "sweep", "hunt", "points")
        ),
        (
            "audit --for 9s torchrun train.py --lr 1 --storage s3",
            "audit --for 9s -- torchrun train.py --lr 1",
        ),
        ("audit ./start.sh", "audit -- ./start.sh"),
        ("audit -m pkg.train", "audit -- -m pkg.train"),
        ("run train.py --lr 1", "--lr is no option of faultlab"),
        ("audit python train.py --api-key 0123456789abcdef", "--api-key MASKED_API_KEY"),
        ("audit", "this folder has no faultlab.yaml"),
        ("audit --for soon -- train.py", "--for: 'soon' is not a duration"),
        ("audit --for 0 -- train.py", "--for: '0' is too short"),
        ("audit --for 10 min -- train.py", "use quotes, as in --for '10 min'"),
        ("audit --resume --resume ckpt -- train.py", "as in --resume '--resume ckpt'"),
        ("audit --resume --resume ckpt", "as in --resume '--resume ckpt'"),
        ("audit --resume -- train.py", "--resume has no value before `--`"),
        ("audit --resume 'last -- train.py", "check its quotes"),
        ("audit --resume --from= -- train.py", "use single quotes"),
        ("audit --resume $checkpoint -- train.py", "write ${checkpoint}"),
        ("audit --out train.py/runs -- train.py", "is not a folder; name another folder with --out"),
    ],
)
def test_it_is_refused(typed, tmp_path, line, message):
    code, _, error = typed(*line.split())
    assert (code, message in error) == (2, True), error
    assert os.listdir(tmp_path) == ["train.py"]


@pytest.mark.parametrize("command", ["audit", "run"])
def test_a_read_only_folder(typed, tmp_path, monkeypatch, command):
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path)  # Permissions do not bind root.
    code, _, error = typed(command, "--", "train.py")
    assert (code, f"you cannot write in {tmp_path}; name another folder with --out" in error) == (2, True)


@pytest.mark.parametrize("command", ["audit", "validate"])
def test_an_unknown_question_in_the_file_is_located(typed, tmp_path, command):
    (tmp_path / "faultlab.yaml").write_text("run: train.py\naudit:\n  only: [crash, resum]\n")
    code, _, error = typed(command, "faultlab.yaml")
    assert code == 2
    assert "faultlab.yaml:3:17: audit.only[1]: unknown question 'resum'; did you mean 'resume'?" in error


def test_the_help_lists_the_questions(typed):
    text = " ".join(typed("audit", "--help")[1].split())
    assert all(summary_of(name).endswith("?") and f"{name} {summary_of(name)}" in text for name in QUESTIONS)
