"""Shows progress on standard error: as a bar on a terminal, and as plain lines in a pipe."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from faultlab.cli.common import errors
from faultlab.report.text import one_line
from faultlab.search.engine import Search
from faultlab.search.experiments import Bug

_LINE_INTERVAL_S = 10.0


def run_with_progress(search: Search, name: str | None, announcement: Callable[[Bug], str]) -> None:
    """Run a search, and announce each bug as it is found. After Ctrl-C, `search.interrupted` is set."""
    with contextlib.suppress(KeyboardInterrupt), Bar(name) as bar:
        search.on_progress = bar.advance
        search.on_bug = lambda bug: bar.say(announcement(bug))
        search.run()


class Bar:
    """A progress bar. With a `name`, a pipe gets a line as each phase begins, and one every few seconds."""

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
            redirect_stdout=False,  # Otherwise, output that is meant for a pipe would go to the terminal.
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
        """Update the bar after a run. `share` says how much of `doing` is done, if that is known."""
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
        """Print one line at once, if the bar has a name."""
        if self._name:
            with self.aside():
                errors.print(f"{one_line(self._name)}: {text}")

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Hide the bar while the caller prints."""
        self._show(False)
        yield
        self._show(True)

    def _show(self, shown: bool) -> None:
        if not self._progress.disable:  # Some releases of rich print a blank line when a disabled bar stops.
            (self._progress.start if shown else self._progress.stop)()
