"""Reads the options from each library's parser, right after it has parsed the command line.

A reader is called with the result of the tapped function, and then with that function's arguments.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

from faultlab.observe import sites
from faultlab.protocol.options import Kind, Option, Parser
from faultlab.rank.recording.options.describing import described

Reader = Callable[..., Iterable[Option]]

_parsed: set[str] = set()  # the names of the options that argparse has read from the command line


def _argparse(
    result: Any, parser: Any, args: Sequence[str] | None = None, *_: Any, **__: Any
) -> Iterator[Option]:
    words = sys.argv[1:] if args is None else list(args)
    if not _is_the_jobs(parser, words):
        return
    values = vars(result[0])
    before = _end_of_options(parser, values, words)
    for action in filter(_can_be_set, parser._actions):
        if words or action.option_strings[0] not in _parsed:  # With no words, it only asks for the defaults.
            _parsed.add(action.option_strings[0])
            yield _of_action("argparse", action, values.get(action.dest), action.type, before)


def _is_the_jobs(parser: Any, words: list[str]) -> bool:
    """Return whether the program is parsing its options, rather than a library that looks for its own."""
    frame: FrameType | None = sys._getframe()
    is_strict = False  # A parser that rejects unknown options has to know all of the job's.
    while frame and _is_parsing(frame, parser):
        is_strict |= frame.f_code.co_name == "parse_args"
        frame = frame.f_back
    if not frame or sites.is_users(frame.f_code.co_filename):
        return True
    package = sites.package_of(frame.f_code.co_filename)
    main = sites.package_of(getattr(sys.modules["__main__"], "__file__", None) or "")
    is_command_line = words == sys.argv[1:] or not set(words).isdisjoint(sys.argv[1:])
    return is_command_line and (is_strict or package == main) and package not in ("hydra", "torch")


def _is_parsing(frame: FrameType, parser: Any) -> bool:
    code = frame.f_code
    if sites.kind_of(code.co_filename) in (sites.Code.OBSERVING, sites.Code.STANDARD):
        return True
    methods = (vars(cls).get(code.co_name) for cls in type(parser).__mro__)
    return not sites.is_users(code.co_filename) and any(getattr(m, "__code__", None) is code for m in methods)


def _end_of_options(parser: Any, values: dict[str, Any], words: list[str]) -> str | None:
    """Return the first word from which on the parser reads no options: `--`, a subcommand or a remainder."""
    ends = {"--"}
    for action in parser._actions:
        if action.nargs == "A...":
            ends.update(action.choices or ())
        elif action.nargs == "..." and values.get(action.dest):
            ends.add(values[action.dest][0])
    return next((word for word in words if word in ends), None)


def _can_be_set(action: Any) -> bool:
    only_prints = action.nargs == 0 and action.const is None and action.default == "==SUPPRESS=="  # `--help`
    return bool(action.option_strings) and not only_prints


def _of_action(parser: Parser, action: Any, value: object, declared: object, before: str | None) -> Option:
    names, negation = list(action.option_strings), None
    kind: Kind | None = None
    if action.nargs == 0:
        negations = [name for name in names[1:] if name.startswith(("--no-", "--no_"))]
        if negations and action.const is None:
            names, negation = [name for name in names if name not in negations], negations[0]
        kind, value = "flag", bool(value) if action.const is None else value == action.const
    elif action.nargs not in (None, "?", 1):
        kind = "other"
    elif action.nargs == "?" and action.const is True and value is None and inspect.isfunction(declared):
        kind = "bool"  # Hugging Face declares an optional boolean like this.
    return described(
        parser,
        names,
        value,
        kind=kind,
        declared=declared,
        choices=action.choices,
        help=action.help,
        negation=negation,
        before=before,
    )


def _jsonargparse(config: Any, parser: Any, *_: Any, **__: Any) -> Iterator[Option]:
    if getattr(parser, "parent_parser", None) is None:  # A subcommand's values are final only in its parent.
        yield from _of_jsonargparse(parser, config)


def _of_jsonargparse(parser: Any, config: Any) -> Iterator[Option]:
    subcommands = next((action for action in parser._actions if action.nargs == "A..."), None)
    chosen = subcommands and config.get(subcommands.dest)
    for action in filter(_can_be_set, parser._actions):
        value = config.get(action.dest)
        if isinstance(value, type(config)):  # The option chooses a class, whose arguments are options too.
            for key, leaf in value.items():
                yield described("jsonargparse", [f"--{action.dest}.{key}"], leaf, before=chosen)
        elif action.dest in config:
            declared = getattr(action, "_typehint", action.type)
            yield _of_action("jsonargparse", action, value, declared, chosen)
    if subcommands and chosen:
        yield from _of_jsonargparse(subcommands.choices[chosen], config[chosen])


def _hydra(config: Any, *_: Any, **__: Any) -> Iterator[Option]:
    # Interpolations stay as they are written, because resolving one may run the user's code.
    tree = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
    # argparse takes the overrides in one piece, so a new one has to follow the last.
    overrides = tree.pop("hydra")["overrides"]["task"]
    rest = sys.argv[sys.argv.index(overrides[-1]) + 1 :] if overrides and overrides[-1] in sys.argv else []
    before = next((word for word in rest if word.startswith("-")), None)
    for name, value in _leaves(tree):
        yield described("hydra", [name], None if value == "???" else value, before=before)


def _leaves(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _tyro(
    _result: Any, _f: Any, spec: Any, _default: Any, given: Any, *_: Any, **__: Any
) -> Iterator[Option]:
    """tyro calls the tapped function once for each dataclass, and for each chosen subcommand."""
    join = sys.modules["tyro._strings"].make_field_name
    for argument in spec.args:
        lowered, field = argument.lowered, argument.field
        names = [name for name in lowered.name_or_flags if name.startswith("-")]
        if not names or lowered.is_fixed():
            continue
        words, value = given.get(join([argument.intern_prefix, field.intern_name])), field.default
        if isinstance(words, list | bool):
            value = lowered.instance_from_str(words)
        if type(value).__module__.startswith("tyro."):  # This marks a missing value.
            value = None
        is_flag, negation = lowered.action not in (None, "append", "count"), None
        if lowered.action == "store_false":
            value = not value
        elif is_flag and lowered.action != "store_true":
            group, dot, name = names[-1].removeprefix("--").rpartition(".")
            negation = f"--{group}{dot}no-{name}"
        yield described(
            "tyro",
            names,
            value,
            kind="flag" if is_flag else None,
            declared=getattr(field, "type_stripped", None),
            help=field.helptext() if callable(field.helptext) else field.helptext,
            negation=negation,
        )


def _click(rest: Any, command: Any, context: Any, *_: Any, **__: Any) -> Iterator[Option]:
    subcommand = next((word for word in rest if word in getattr(command, "commands", ())), None)
    kinds: dict[str, Kind] = {"integer": "int", "int": "int", "float": "float", "boolean": "bool"}
    for parameter in command.params:
        if parameter.param_type_name == "option" and parameter.name in context.params:
            value, declared = context.params[parameter.name], getattr(parameter, "type", None)
            annotation = getattr(getattr(parameter, "type_descriptor", None), "annotation", None)  # typer's
            yield described(
                "click",
                parameter.opts,
                None if type(value).__name__ == "Sentinel" else value,
                kind="flag" if parameter.is_flag else kinds.get(getattr(declared, "name", "").split(" ")[0]),
                declared=annotation,
                choices=getattr(declared, "choices", None),
                help=parameter.help,
                negation=next(iter(parameter.secondary_opts), None),
                before=subcommand or ("--" if "--" in sys.argv else None),
            )


def _fire(parse: Any, function: Any, *_: Any, **__: Any) -> Iterator[Option]:
    """The tapped function returns the function with which fire is about to parse the arguments."""
    words = sys.argv[1:]
    flags = next((words[index:] for index, word in enumerate(words) if word.startswith("--")), [])
    try:
        (positional, named), *_unused = parse(flags)
    except sys.modules["fire.core"].FireError:  # A required argument is given by position.
        positional, named = [], {}
    signature = inspect.signature(function)
    given = signature.bind_partial(*positional, **named).arguments
    for name, parameter in signature.parameters.items():
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            value = given.get(name, None if parameter.default is parameter.empty else parameter.default)
            yield described("fire", [f"--{name}"], value, declared=parameter.annotation)


# Each entry has a module, the function in it to tap, and the reader.
READERS: tuple[tuple[str, str, Reader], ...] = (
    ("argparse", "ArgumentParser.parse_known_args", _argparse),
    ("jsonargparse", "ArgumentParser.parse_args", _jsonargparse),
    ("hydra._internal.hydra", "Hydra.compose_config", _hydra),
    ("tyro._calling", "callable_with_args", _tyro),
    ("click.core", "Command.parse_args", _click),
    ("typer._click.core", "Command.parse_args", _click),
    ("fire.core", "_MakeParseFn", _fire),
)
