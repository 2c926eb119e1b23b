"""Records the job's command-line options as the job parses them.

`parsers` reads each library's parser, `scripts` guesses at a script that has none, and `describing` turns
what they find into options. These read the libraries' private attributes. If a release has changed those, its
options are not recorded and the job runs on.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from faultlab.observe import hook_errors, tap
from faultlab.protocol import events
from faultlab.protocol.options import Option
from faultlab.rank.recording.options import parsers, scripts
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports

_unreported: dict[str, Option] = {}  # what this process has parsed before it was observed


@functools.cache
def install() -> None:
    """Tap each parser once the program has imported it."""
    for module, path, reader in parsers.READERS:
        imports.after(module, functools.partial(_tap, module, path, reader))


def report_to(recorder: Recorder) -> None:
    """Report the options that have been parsed so far. The later ones go to the observer."""
    install()
    _emit(recorder, [*_read(scripts.guessed_options), *_unreported.values()])
    _unreported.clear()
    tap.before_init.append(_report_variables)


def _report_variables(rank: int, world_size: int) -> None:
    """Report the options of a script with no parser again, now that it has given them their values."""
    if isinstance(tap.observer, Recorder):
        _emit(tap.observer, _read(scripts.guessed_options))


def _tap(module: str, path: str, reader: parsers.Reader) -> None:
    *owners, name = path.split(".")
    with contextlib.suppress(AttributeError, KeyError):
        owner = functools.reduce(getattr, owners, sys.modules[module])
        tap.replace(owner, name, functools.partial(_reading, reader))


def _reading(reader: parsers.Reader, parse: Callable[..., Any]) -> Callable[..., Any]:
    passed_on = hook_errors.on_behalf(parse)

    def parse_and_read(*args: Any, **kwargs: Any) -> Any:
        result, observer = passed_on(*args, **kwargs), tap.observer
        if not isinstance(observer, Recorder):
            _unreported.update((option["name"], option) for option in _read(reader, result, *args, **kwargs))
        elif observer.settings.survey:
            _emit(observer, _read(reader, result, *args, **kwargs))
        return result

    return functools.wraps(parse)(tap.guarded(parse_and_read))


def _read(reader: Callable[..., Iterable[Option]], /, *args: Any, **kwargs: Any) -> list[Option]:
    options = []
    try:
        for option in reader(*args, **kwargs):
            options.append(option)
    except Exception as error:
        if hook_errors.is_from_handler(error):
            raise
    return options


def _emit(recorder: Recorder, options: list[Option]) -> None:
    if options:
        recorder.emit(events.Options, options=options)
