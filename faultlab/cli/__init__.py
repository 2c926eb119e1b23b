"""The `faultlab` command."""

from __future__ import annotations

import signal
import sys
from typing import Annotated

import typer

from faultlab.cli import auditing, inspecting, running, searching, streams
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
app.command()(auditing.audit)
app.command()(running.run)
app.command()(searching.sweep)
app.command()(searching.hunt)
app.command()(inspecting.points)
app.command()(inspecting.report)
app.command()(inspecting.validate)
app.command()(inspecting.schema)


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


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the history so far is kept
    streams.ignore_closed_pipes()
    try:
        app(prog_name="faultlab")
    except (ScenarioError, HistoryError) as error:
        errors.print(printable(str(error)))
        sys.exit(BAD_INPUT)
    except OSError as error:  # such as a folder for runs that cannot be written
        errors.print(printable(str(error)))
        sys.exit(BROKE)
    except Exception:
        errors.print_exception()
        sys.exit(BROKE)
