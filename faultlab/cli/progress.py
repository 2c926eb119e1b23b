"""Progress on standard error: a bar with rate and time left on a terminal, or else plain lines."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from faultlab.cli.common import errors
from faultlab.report.text import one_line

_LINE_INTERVAL_S = 10.0


class Bar:
    """With a `name`, a pipe gets a line as each stage begins, and then one every few seconds."""

    def __init__(self, name: str | None = None) -> None:
        self._name, self._line_s = name, time.monotonic()
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[rate]}"),
            TimeRemainingColumn(),
            console=errors,
            transient=True,
            redirect_stdout=False,  # or what is meant for a pipe would go to the terminal
            refresh_per_second=4,
            disable=not sys.stderr.isatty(),
        )
        self._doing, self._runs, self._since_s = "starting", 0, time.monotonic()
        self._task = self._progress.add_task(self._doing, total=None, rate="")

    def __enter__(self) -> Bar:
        self._show(True)
        return self

    def __exit__(self, *_: object) -> None:
        self._show(False)

    def advance(self, doing: str, share: float | None) -> None:
        """After each run. `share` is how much of `doing` is done, if that is known."""
        if is_new := doing != self._doing:
            self._progress.remove_task(self._task)
            self._task = self._progress.add_task(
                one_line(doing, 40), total=None if share is None else 1, rate=""
            )
            self._doing, self._runs, self._since_s = doing, 0, time.monotonic()
        else:
            self._runs += 1
        rate = f"{self._runs / (time.monotonic() - self._since_s):.1f} runs/s" if self._runs else ""
        self._progress.update(self._task, completed=share, rate=rate)
        if (
            self._name
            and self._progress.disable
            and (is_new or time.monotonic() > self._line_s + _LINE_INTERVAL_S)
        ):
            self._line_s = time.monotonic()
            done = "" if share is None else f"{share:.0%}"
            self.say(", ".join(filter(None, [doing, done, rate])))

    def say(self, text: str) -> None:
        """One line, at once. Without a `name`, nothing."""
        if self._name:
            with self.aside():
                errors.print(f"{one_line(self._name)}: {text}")

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For printing."""
        self._show(False)
        yield
        self._show(True)

    def _show(self, shown: bool) -> None:
        if not self._progress.disable:  # some releases of rich print a blank line as a disabled bar stops
            (self._progress.start if shown else self._progress.stop)()
