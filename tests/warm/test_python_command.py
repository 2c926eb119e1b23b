"""Which command lines a fork may stand in for."""

import os
import sys

import pytest

from faultlab.warm import python_command

FOLDER, NAME = os.path.split(sys.executable)
THROUGH_SHELL = "#!/bin/sh\n'''exec' {} \"$0\" \"$@\"\n' '''\n"


def parsed(tmp_path, head, *arguments):
    (tmp_path / "tool").write_text(head)
    (tmp_path / "tool").chmod(0o755)
    env = {"PATH": os.pathsep.join([str(tmp_path), FOLDER])}
    return python_command.parse(["tool", *arguments], python_command.candidates("tool", env), env, "/")


@pytest.mark.parametrize(
    "head",
    [
        f"#!{sys.executable}\n",
        f"#!/usr/bin/env {NAME}\n",
        THROUGH_SHELL.format(sys.executable),
        THROUGH_SHELL.format(f'"{sys.executable}"'),
    ],
)
def test_a_script_of_this_python(tmp_path, head):
    command = parsed(tmp_path, head, "-x")
    assert (command.executable, command.program) == (sys.executable, [str(tmp_path / "tool"), "-x"])


@pytest.mark.parametrize("head", ["#!/bin/sh\npython job.py", "print()", "#!/nowhere/python\n", "#!\n"])
def test_any_other_program(tmp_path, head):
    assert parsed(tmp_path, head) is None


def test_a_link_to_this_python_belongs_to_another_environment(tmp_path):
    (tmp_path / "python").symlink_to(sys.executable)
    assert parsed(tmp_path, f"#!{tmp_path}/python\n") is None


@pytest.mark.parametrize(
    ("words", "is_fit"),
    [("-m a", True), ("-c a", True), (f"-u {__file__}", True), ("missing.py", False), (".", False)]
    + [(words, False) for words in ("", "-", "-m", "-V", "-I -c a", "-X dev -m a")],
)
def test_what_python_is_to_run(monkeypatch, words, is_fit):
    monkeypatch.setattr(python_command, "_OWN_OPTIONS", [])
    env = {"PYTHONUNBUFFERED": "1"}
    command = python_command.parse([NAME, *words.split()], [sys.executable], env, "/")
    assert (python_command.why_cold(command, env, "/", env) is None) == is_fit
