"""Lists the arguments that may make a job resume, the likeliest first.

The names, help texts and types of the job's options give the order. `resuming` tries each guess in a run.
"""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from faultlab.audit import source
from faultlab.audit.options import words_for
from faultlab.protocol.options import Option
from faultlab.sandbox.paths import is_within
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import escape, names_checkpoint
from faultlab.training.checkpoints import Checkpoint
from faultlab.training.saves import is_numbered, pattern_of

_CHECKPOINT, _FOLDER, _RUN, _STEP = "${checkpoint}", "${checkpoint.folder}", "${checkpoint.run}", "${step}"
_PADDED = "${step.padded}"

_RESUME = "(auto)?(resum|continu|restor|restart|recover|reload)[a-z]*"
_SOURCE = "ckpt|chkpt|checkpoint|snapshot|load|from"
_COUNT = "step|iter|iteration|epoch"
_DIRECTORY = "dir|directory|folder"
_FILLER = f"auto|do|enabled?|file|if|last|latest|mode|path|run|state|train|training|{_COUNT}|{_DIRECTORY}"
_NEW_TRAINING = re.compile(r"\b(init|pre.?train|fine.?tun|eval|test|infer|teacher|warm.?start|only)")
_OPPOSITE = "no|not|dont|disable|ignore|reset|skip|without|best"
_KEYWORDS = ("resume", "auto", "latest", "last", "must", "allow", "true", "yes")
_MOST_UNHINTED = 4  # Among more options than this, a blind guess is not worth a run.


class Hint(enum.IntEnum):
    """What the name and the help of an option suggest. The order is that of the trials."""

    RESUME = 0
    CHECKPOINT = 1  # It names a checkpoint, and does not say what for.
    RELATED = 2  # It has to do with resuming or with checkpoints, among other things.
    NONE = 3
    NEW_TRAINING = 4


@dataclass(frozen=True)
class Guess:
    args: tuple[str, ...]
    option: str  # the name of the option that it is mainly about
    hint: Hint

    def plus(self, words: tuple[str, ...]) -> Guess:
        return replace(self, args=(*self.args, *words))


def guesses(options: Sequence[Option], checkpoint: Checkpoint, *, is_confined: bool) -> list[Guess]:
    """Return the guesses for a job that saves checkpoints like this one.

    An option of unknown meaning could do anything. It is tried only in a job that `is_confined`.
    """
    by_hint: dict[Hint, list[Option]] = {hint: [] for hint in Hint}
    for option in sorted(options, key=lambda option: (not _has(option, "resume"), len(_words_in(option)))):
        hint = _hint_of(option)
        is_free = hint is Hint.RESUME or not _is_set(option) or _keywords(option)
        is_safe = hint <= Hint.CHECKPOINT and not _has(option, "restart|reload")
        if is_free and (is_confined or is_safe) and _values(option, hint, checkpoint):
            by_hint[hint].append(option)
    unhinted = by_hint[Hint.NONE]
    for kinds in (("text", "flag", "bool"), ("text",), ()):
        by_hint[Hint.NONE] = [option for option in unhinted if option["kind"] in kinds]
        if len(by_hint[Hint.NONE]) <= _MOST_UNHINTED:
            break
    same_output = list(_same_output(options, checkpoint))
    found: list[Guess] = []
    for hint, alike in by_hint.items():
        each = [
            [Guess(_spelled(option, v), option["name"], hint) for v in _values(option, hint, checkpoint)]
            for option in alike
        ]
        found += [guess for nth in zip_longest(*each) for guess in nth if guess]
        if hint is Hint.RESUME:
            paths = [option for option in by_hint[Hint.CHECKPOINT] if option["kind"] == "text"][:1]
            places = [*same_output, *(_spelled(o, _values(o, Hint.CHECKPOINT, checkpoint)[0]) for o in paths)]
            switches = [guess for guess in found if not names_checkpoint(guess.args)]
            found += [guess.plus(place) for guess in switches[:1] for place in places]
        elif hint is Hint.CHECKPOINT:
            found += [Guess(words, words[0], Hint.NONE) for words in same_output if is_confined]
    return found


def in_style_of(scenario: Scenario) -> list[Option]:
    """Make up an option for a job with no known parser, if its command has words such as `epochs=3`."""
    words = scenario.command[0][1:] if scenario.command else (scenario.run or ())[1:]
    if not any(re.match(r"[a-z][\w.]*=", word) for word in words):
        return []
    return [{"name": "resume", "parser": "globals", "kind": "text", "value": None}]


def with_keywords(options: Sequence[Option], files: Sequence[str]) -> list[Option]:
    """Add the words that the job's source compares each option with. Its help may not mention them."""
    compared, extended = source.compared_strings(files), []
    for option in options:
        variable = option["name"].rpartition(".")[2].lstrip("-").replace("-", "_").lower()
        words = [*option.get("keywords", ()), *compared.get(variable, ())]
        extended.append(option | {"keywords": words} if words and option["kind"] == "text" else option)
    return extended


def says_resume(option_name: str) -> bool:
    """Return whether the job's own word for an option is "resume"."""
    return "resum" in option_name.lower()


def may_resume_by_itself(options: Sequence[Option]) -> bool:
    """Return whether the job is likely to resume with its command as it is."""
    likely = [option for option in options if _hint_of(option) <= Hint.CHECKPOINT]
    return not likely or any(_is_set(option) and _hint_of(option) is Hint.RESUME for option in likely)


def restoring_more(options: Sequence[Option], checkpoint: Checkpoint) -> Iterator[tuple[str, ...]]:
    """Yield the words that may make a resumed job restore more, such as `--load-optimizer`."""
    for option in options:
        if _is_set(option) or _has(option, _OPPOSITE) or _hint_of(option) is Hint.NEW_TRAINING:
            continue
        if option["kind"] in ("flag", "bool") and _has(option, "resum[a-z]*|restore|load"):
            yield _spelled(option, True)
        elif option["kind"] == "text" and _has(option, "opt|optim[a-z]*") and checkpoint.optimizer_elsewhere:
            path = os.path.relpath(checkpoint.optimizer_elsewhere, os.path.dirname(checkpoint.path) or ".")
            yield _spelled(option, f"{_FOLDER}/{_with_step(escape(path), [checkpoint])}")


def allowing_old_output(options: Sequence[Option]) -> tuple[str, ...]:
    """Return the words that may let a job start although its output folder exists."""
    switches = (option for option in options if option["kind"] in ("flag", "bool") and not option["value"])
    allowing = (
        each for each in switches if _has(each, "overwrite|exists?|existing") or _words_in(each) == ["force"]
    )
    found = next(allowing, None)
    return _spelled(found, True) if found else ()


def telling_the_step(options: Sequence[Option]) -> tuple[str, ...]:
    """Return the words that may tell a job at which step or epoch to go on."""
    counts = (option for option in options if option["kind"] == "int" and _has(option, _COUNT))
    found = next((option for option in counts if _has(option, "start|starting|first|begin")), None)
    return _spelled(found, _STEP) if found else ()


def with_newest_by_name(args: tuple[str, ...], checkpoints: Sequence[Checkpoint]) -> tuple[str, ...]:
    """Return the arguments with the newest checkpoint in place of a numbered or dated one."""
    last = checkpoints[-1]
    forms = {last.file_path: _main_file(last), last.path: _CHECKPOINT}

    def changed(word: str) -> str:
        option, value = match.groups() if (match := re.fullmatch(r"([\w.+-]+=)(.*)", word)) else ("", word)
        for prefix, text in ((option, value), ("", word)):
            found = os.sep + os.path.normpath(text)
            for path, placeholder in reversed(forms.items()):
                is_fixed = last.number is None and found.endswith(os.sep + path)
                if pattern_of(found).endswith(os.sep + pattern_of(path)) and not is_fixed:
                    return prefix + placeholder
        return word if value.isdigit() else option + _with_step(value, checkpoints)

    return tuple(word if names_checkpoint([word]) else changed(word) for word in args)


def _with_step(path: str, checkpoints: Sequence[Checkpoint]) -> str:
    """Put the step into each part of a path that is like a numbered file or folder of a save."""
    last = checkpoints[-1]
    first, parts = (
        {part for path in each.save.paths.values() for part in path.split(os.sep)}
        for each in (checkpoints[0], last)
    )
    numbered = sorted(parts - first if len(checkpoints) > 1 else parts)
    names = [re.split("([0-9]{1,18})", n) for part in numbered for n in (part, os.path.splitext(part)[0])]

    def changed(part: str) -> str:
        pieces = re.split("([0-9]{1,18})", part)
        for saved in (name for name in names if name[::2] == pieces[::2]):
            for index in range(1, len(saved), 2):
                if int(saved[index]) == last.number:
                    is_padded = any(each.digits != str(each.step) for each in checkpoints)
                    return "".join([*pieces[:index], _PADDED if is_padded else _STEP, *pieces[index + 1 :]])
        return part

    return os.sep.join(map(changed, path.split(os.sep)))


def with_newest_by_number(args: tuple[str, ...]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield each value that is a number, and the arguments with the step in its place."""
    for index, word in enumerate(args):
        if match := re.fullmatch("(.*=)?([0-9]{1,18})", word):
            step = _STEP if match[2] == str(int(match[2])) else _PADDED
            yield int(match[2]), (*args[:index], (match[1] or "") + step, *args[index + 1 :])


def _is_set(option: Option) -> bool:
    return bool(option["value"]) and str(option["value"]).lower() not in ("-1", "none", "null", "no", "false")


def _words_in(option: Option) -> list[str]:
    """Return the words of an option's name. Those of its section count only if they are about resuming."""
    *sections, name = option["name"].split(".")
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]
    return [section for section in sections[-1:] if re.fullmatch(_RESUME, section.strip("-"))] + words


def _has(option: Option, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word.strip("-")) for word in _words_in(option))


def _hint_of(option: Option) -> Hint:
    words, text = [word.strip("-") for word in _words_in(option)], option.get("help", "").lower()
    if "resume" in _keywords(option):
        return Hint.RESUME
    help_says_resume = bool(re.search(r"\b(resum|continu)", text))
    if _NEW_TRAINING.search(" ".join(words)) or (_NEW_TRAINING.search(text) and not help_says_resume):
        is_related = help_says_resume or _has(option, _RESUME)
        return Hint.RELATED if is_related and not _NEW_TRAINING.search(" ".join(words)) else Hint.NEW_TRAINING
    is_plain = all(re.fullmatch(f"{_RESUME}|{_SOURCE}|{_FILLER}", word) for word in words)
    if is_plain and (_has(option, _RESUME) or (help_says_resume and _has(option, _SOURCE))):
        return Hint.RESUME
    if is_plain and _has(option, _SOURCE):
        return Hint.CHECKPOINT
    takes_path = option["kind"] == "text" and (_has(option, _SOURCE) or "checkpoint" in text)
    return Hint.RELATED if takes_path or help_says_resume or _has(option, _RESUME) else Hint.NONE


def _keywords(option: Option) -> list[str]:
    """Return the words such as `auto` that the option takes, as its choices or its help name them."""
    quoted = re.findall(r"""['"`](\w+)['"`]""", option.get("help", ""))
    quoted += re.findall(r"\b(?:or|,) (auto|latest)\b", option.get("help", ""))
    if option["value"] == "scratch":  # The opposite is rarely written down in a script with no parser.
        quoted.append("resume")
    named = option.get("choices") or [*option.get("keywords", ()), *quoted]
    found = (word for keyword in _KEYWORDS for word in named if word.lower() == keyword)
    return [word for word in dict.fromkeys(found) if word != option["value"]]


def _values(option: Option, hint: Hint, checkpoint: Checkpoint) -> list[object]:
    """Return the values that are worth trying. The less likely an option is, the fewer it gets."""
    kind = option["kind"]
    steps: list[object] = [] if checkpoint.number is None or "choices" in option else [_STEP]
    if kind in ("flag", "bool"):
        return [] if option["value"] or hint is Hint.NEW_TRAINING or _has(option, _OPPOSITE) else [True]
    if kind == "int":
        if hint > Hint.CHECKPOINT or (option["value"] or 0) > 0:
            return []
        return steps if _has(option, _COUNT) else [1, *steps] if option["value"] == 0 else [*steps, 1]
    if kind == "float" or (kind == "other" and hint > Hint.CHECKPOINT):
        return []
    if hint is Hint.NEW_TRAINING and not _has(option, _SOURCE):
        return []
    keywords: list[object] = list(_keywords(option)[:1]) if hint < Hint.NONE else []
    if "choices" in option:
        return keywords
    paths: list[object] = [_CHECKPOINT, _main_file(checkpoint)]
    if os.path.dirname(checkpoint.path):
        is_likelier = _has(option, _DIRECTORY) and checkpoint.path == checkpoint.file_path
        paths.insert(0 if is_likelier else 2, _FOLDER)
    if is_numbered(checkpoint.run):
        paths.insert(0 if _has(option, "id|name") else len(paths), _RUN)
        paths.append(_run_folder(checkpoint))
    # A job that finds its checkpoint by a keyword is tested more fully with that. "last" names a file.
    is_in_vain = keywords == ["last"] and "last" not in " ".join(checkpoint.save.paths.values())
    counts = steps if _has(option, _COUNT) else []
    found = [*([] if is_in_vain else keywords), *counts, *paths, *keywords, *steps, "True"]
    return list(dict.fromkeys(found))[: {Hint.RESUME: None, Hint.CHECKPOINT: 3}.get(hint, 1)]


def _main_file(checkpoint: Checkpoint) -> str:
    rest = checkpoint.file_path.removeprefix(checkpoint.path)
    return _CHECKPOINT + escape(rest) if pattern_of(rest) == rest else _CHECKPOINT


def _run_folder(checkpoint: Checkpoint) -> str:
    folders = os.path.dirname(checkpoint.path).split(os.sep)
    return _FOLDER + "/.." * folders[::-1].index(checkpoint.run)


def _same_output(options: Sequence[Option], checkpoint: Checkpoint) -> Iterator[tuple[str, ...]]:
    """Yield the words that may give a job its earlier output folder again, if it numbers or dates those."""
    folder = os.path.dirname(checkpoint.path)
    if not is_numbered(checkpoint.run):
        return

    def is_output(option: Option) -> bool:
        if value := option["value"]:
            return isinstance(value, str) and is_within(
                pattern_of(folder), pattern_of(os.path.normpath(value))
            )
        return _has(option, "out|output|outdir|logdir|workdir") or (
            _has(option, _DIRECTORY) and _has(option, "run|save|work|log|exp")
        )

    def is_name(option: Option) -> bool:
        words = "run|exp|experiment|job|name|id|version"
        return not _is_set(option) and all(re.fullmatch(words, word) for word in _words_in(option))

    texts = [option for option in options if option["kind"] == "text"]
    if named := next(filter(is_name, texts), None):
        yield _spelled(named, _RUN)
    if output := next(filter(is_output, texts), None):
        yield _spelled(output, _run_folder(checkpoint))
    if options and options[0]["parser"] == "hydra":
        yield (f'hydra.run.dir="{_run_folder(checkpoint)}"',)


def _spelled(option: Option, value: object) -> tuple[str, ...]:
    words = words_for(option, value)
    # The user is shown these words within single quotes, and hydra takes either kind.
    return tuple(word.replace("'", '"') for word in words) if option["parser"] == "hydra" else words
