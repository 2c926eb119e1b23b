"""Implements `--save-as`, which writes a job and the options of its audit into a scenario file.

A file that exists is edited line by line, so that its comments, its layout and its other keys stay. The lines
of a value that is replaced become a comment. The result is read back before it takes the file's place, and if
it does not say what it should, the file is left alone.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from faultlab.scenario import reader, writer
from faultlab.scenario.loader import is_yaml, load
from faultlab.scenario.masking import variables_of, without_secrets
from faultlab.scenario.model import Scenario
from faultlab.scenario.portable import relative
from faultlab.scenario.problems import Problem, ScenarioError

_ELSEWHERE = "it is unchanged, so edit it by hand or save under another name"


def save(scenarios: Sequence[Scenario], file: Path) -> Scenario:
    """Write one scenario's keys into a file, and return it with the file's others. Raises ScenarioError."""
    if len(scenarios) != 1:
        _refuse(file, f"this file can take one job, and {len(scenarios)} were given; name only one")
    [scenario] = scenarios
    if not is_yaml(file.name):
        _refuse(file, "the name of a scenario file ends in .yaml; save as faultlab.yaml, for example")
    text = reader.read_text(file) if file.exists() else ""
    documents = reader.documents(text, file)
    keys, old = scenario.given_keys(), _only_case(file, documents)
    if scenario.confinement:  # The sandbox implies the copy.
        keys.pop("copy_cwd", None)
    if scenario.audit.scheduler:  # The flag sets both keys.
        keys.pop("scheduler", None)
    if old:
        scenario, keys = _merged(old, scenario, keys)
    here = old.here if old and old.here else file.absolute().parent.resolve()
    data = writer.to_data(relative(without_secrets(scenario), here))
    changes = {key: data.get(key) for key in keys}
    if old and "audit" in changes:
        changes["audit"] = {key: data["audit"][key] for key in keys["audit"]}
    if documents:
        edited = _edited(text, documents[0], changes, file)
    else:
        edited = _with_line_end(text) + writer.document(changes)
    if edited != text:
        _replace(file, edited)
    return scenario


def describe_saved(scenario: Scenario, file: Path) -> str:
    variables = ", ".join(variables_of(without_secrets(scenario)))
    return f"saved the job as {file}" + (
        f", which needs these environment variables: {variables}" if variables else ""
    )


def _only_case(file: Path, documents: list[reader.Document]) -> Scenario | None:
    if not documents:
        return None
    try:
        old, *others = load(file, check_files=False)
    except ScenarioError as error:
        problem = Problem(f"this is not a valid scenario; {_ELSEWHERE}", file)
        raise ScenarioError([problem, *error.problems]) from None
    if others or "matrix" in documents[0].data:
        _refuse(file, f"this file has a matrix, or several scenarios; {_ELSEWHERE}")
    return old


def _merged(old: Scenario, new: Scenario, keys: dict[str, Any]) -> tuple[Scenario, dict[str, Any]]:
    """Return the old scenario with the new one's keys, and those of the keys that change it."""
    stored, stored_before = without_secrets(new), without_secrets(old)

    def differing(names: Any, after: object, before: object) -> list[str]:
        return [name for name in names if getattr(after, name) != getattr(before, name)]

    changed = {key: keys[key] for key in differing(keys.keys() - {"name", "audit"}, stored, stored_before)}
    changed = {key: changed[key] for key in keys if key in changed}
    if other_program := {"run", "command"} & (old.model_fields_set - keys.keys()):
        changed |= dict.fromkeys(other_program)
    options = new.audit.given_keys()
    if new.audit.accept:
        options["accept"] = tuple(dict.fromkeys(old.audit.accept + new.audit.accept))
    merged: dict[str, Any] = keys | changed | {"name": old.name, "audit": old.audit.given_keys() | options}
    result = old.replace(**merged)
    if names := differing(options, without_secrets(result).audit, stored_before.audit):
        changed["audit"] = names
    return result, changed


def _edited(text: str, document: reader.Document, changes: dict[str, Any], file: Path) -> str:
    """Return the text with these values for some keys. None removes a key, and `audit` is merged."""
    lines = _with_line_end(text).splitlines(keepends=True)
    if len(lines) != _with_line_end(text).replace("\r\n", "\n").replace("\r", "\n").count("\n"):
        _refuse(file, f"this file has unusual line breaks; {_ELSEWHERE}")
    expected, audit = dict(document.data), dict(document.data.get("audit") or {})
    if "audit" in changes:
        audit |= changes["audit"]
    edits = []
    if "audit" in changes and document.lines_of_keys("audit"):
        edits += _edits(lines, document.lines_of_keys("audit"), changes["audit"])
        expected["audit"], changes = audit, {key: value for key, value in changes.items() if key != "audit"}
    elif "audit" in changes:
        changes = changes | {"audit": audit}
    if not (keys := document.lines_of_keys()):
        _refuse(file, f"this file is written within {{...}}; {_ELSEWHERE}")
    edits += _edits(lines, keys, changes)
    line_end = "\r\n" if "\r\n" in text else "\n"
    # Of two edits at one line, the one that was listed first must end up first.
    for _, (span, new) in sorted(
        enumerate(edits), key=lambda edit: (edit[1][0].start, edit[0]), reverse=True
    ):
        lines[span.start : span.stop] = [line.rstrip("\r\n") + line_end for line in new]
    expected = {key: value for key, value in (expected | changes).items() if value is not None}
    _check(edited := "".join(lines), expected, file)
    return edited


def _edits(
    lines: list[str], keys: Mapping[str, reader.KeyLines], changes: Mapping[str, Any]
) -> list[tuple[range, list[str]]]:
    """Return the lines to replace in one mapping, each with what takes their place."""
    indent = " " * next(iter(keys.values())).column
    end = max(key.lines.stop for key in keys.values())
    edits = []
    for name, value in changes.items():
        span = keys[name].lines if name in keys else range(end, end)
        old = [f"{indent}# {lines[number].removeprefix(indent)}" for number in span]
        new = [] if value is None else writer.document({name: value}).splitlines()
        edits.append((span, old + [indent + line for line in new]))
    return edits


def _check(text: str, expected: dict[str, Any], file: Path) -> None:
    """Refuse an edit that has had other effects, as when another key has an alias of a replaced value."""
    try:
        found = [document.data for document in reader.documents(text, file) if not document.problems]
    except ScenarioError:
        found = []
    given = [{key: value for key, value in data.items() if value is not None} for data in found]
    if given != [reader.documents(writer.document(expected), file)[0].data]:
        _refuse(file, f"the keys cannot be replaced without changing others; {_ELSEWHERE}")


def _with_line_end(text: str) -> str:
    return text if text.endswith(("\n", "\r")) or not text else text + "\n"


def _replace(file: Path, text: str) -> None:
    """Replace the file at once, through a link if it is one, and keep its permissions."""
    real = file.resolve()
    try:
        if not real.exists():
            real.write_text(text, "utf-8")
            return
        real.open("r+b").close()  # A rename would replace even a file that the user has made read-only.
        with tempfile.TemporaryDirectory(dir=real.parent, prefix=".faultlab-") as folder:
            (partial := Path(folder, real.name)).write_bytes(text.encode())
            shutil.copymode(real, partial)
            os.replace(partial, real)
    except OSError as error:
        _refuse(file, f"cannot be written: {error.strerror}; check its folder, or save under another name")


def _refuse(file: Path, message: str) -> NoReturn:
    raise ScenarioError([Problem(message, file)])
