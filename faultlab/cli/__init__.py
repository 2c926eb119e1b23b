"""The `faultlab` command."""

from __future__ import annotations

import io
import signal
import sys
from typing import Annotated, Any

import typer

from faultlab.cli import explaining, running, searching
from faultlab.cli.arguments import ProgramCommand
from faultlab.cli.common import BAD_INPUT, BROKE, errors
from faultlab.history.reader import HistoryError
from faultlab.report.text import printable
from faultlab.scenario import ScenarioError

app = typer.Typer(
    help="Fault-injection tests for programs built on torch.distributed.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=searching.AuditCommand)(searching.audit)
app.command()(explaining.explain)
app.command(cls=ProgramCommand)(running.run)
app.command(cls=ProgramCommand)(searching.sweep)
app.command(cls=ProgramCommand)(searching.hunt)
app.command(cls=ProgramCommand)(running.points)
app.command()(running.report)
app.command()(running.validate)
app.command()(running.schema)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("faultlab", version("faultlab"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


class _Pipe(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _ignore_closed_pipes() -> None:
    """Discard output once its reader has gone, so that `| head` cannot change the exit code."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True))


def main() -> None:
    # SIGTERM is treated like Ctrl-C, so that the history so far is kept.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _ignore_closed_pipes()
    try:
        app(prog_name="faultlab")
    except (ScenarioError, HistoryError) as error:
        errors.print(printable(str(error)))
        sys.exit(BAD_INPUT)
    except OSError as error:  # For example, the folder for runs cannot be written.
        errors.print(printable(str(error)))
        sys.exit(BROKE)
    except Exception:
        errors.print_exception()
        sys.exit(BROKE)
