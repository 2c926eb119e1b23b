"""Fills in `${checkpoint}` and `${step}`: the newest checkpoint that the earlier launches saved whole.

If there is none yet, the launch starts without the arguments that would make it resume.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from faultlab.history import reader
from faultlab.runner.specs import Shared
from faultlab.sandbox.paths import is_within
from faultlab.scenario import Resumes, Scenario
from faultlab.scenario.placeholders import escape, fill_checkpoint, names_checkpoint, without_checkpoint
from faultlab.training.checkpoints import newest_checkpoint
from faultlab.training.files import without_host
from faultlab.training.model import Training, has_succeeded

_Words = tuple[str, ...]


def needs_checkpoint(launch: Scenario) -> bool:
    return any(map(names_checkpoint, launch.program_words()))


def with_checkpoint(launch: Scenario, scenario: Scenario, shared: Shared) -> Scenario:
    """Return a later launch of `scenario` as it is to be started."""
    history = reader.read(shared.folder)
    baselines = (each.launches[:1] for each in history.baselines if each.launches)
    uninterrupted = next((Training(first) for first in baselines if has_succeeded(first[0])), None)
    checkpoint = newest_checkpoint(Training(history.launches, uninterrupted))
    if checkpoint is None:
        return _from_the_start(launch, scenario)
    path = _location(
        without_host(checkpoint.path), scenario.launches()[checkpoint.file.launch.number - 1], shared
    )

    def filled(text: str) -> str:
        return fill_checkpoint(text, path=path, run=escape(checkpoint.run), digits=checkpoint.digits)

    env = {name: filled(value) for name, value in launch.env.items()}
    return _changed(launch, lambda words: tuple(map(filled, words)), env)


def _from_the_start(launch: Scenario, scenario: Scenario) -> Scenario:
    resumes = scenario.written_launches()[-1].expect.resumes or Resumes()
    kept = {
        name: value
        for name, value in launch.env.items()
        if not names_checkpoint([value]) and resumes.env.get(name) != value
    }
    return _changed(launch, lambda words: without_checkpoint(words, resumes.args), scenario.env | kept)


def _changed(launch: Scenario, change: Callable[[_Words], _Words], env: dict[str, str]) -> Scenario:
    if launch.command:
        return launch.model_copy(update={"command": tuple(map(change, launch.command)), "env": env})
    return launch.model_copy(update={"run": launch.run and change(launch.run), "env": env})


def _location(name: str, writer: Scenario, shared: Shared) -> str:
    """Return where the file that a history calls `name` lies in this run, as a scenario's text.

    The path is absolute, because a job may change its working folder before it loads.
    """
    own = os.path.realpath(shared.workdir)
    workdir = os.path.realpath(shared.fill(writer.cwd)) if writer.cwd else own
    names = shared.sandbox.names(workdir) if shared.sandbox else {}
    places = [
        os.path.join(folder, os.path.relpath(name, called))
        for folder, called in sorted(names.items(), key=lambda pair: -len(pair[1]))
        if called and is_within(name, called)
    ]
    copies = (place for place in places if os.path.isdir(os.path.dirname(place)))
    path = next(copies, os.path.join(workdir, name))
    # A text that is the same in every run lets the launch start warm.
    return "${workdir}" + escape(path.removeprefix(own)) if is_within(path, own) else escape(path)
