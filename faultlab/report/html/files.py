"""Writes a run's page and trace into its folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from faultlab.checks import Judgement
from faultlab.history.folders import replace_file
from faultlab.history.model import History
from faultlab.report.html.lanes import lay_out
from faultlab.report.html.page import page
from faultlab.report.html.trace import trace
from faultlab.report.moments import paired
from faultlab.report.summary import PAGE_FILE, TRACE_FILE, findings_of

if TYPE_CHECKING:
    from faultlab.scenario import Scenario


def write_files(scenario: Scenario, history: History, judgement: Judgement, folder: Path) -> Path:
    """Writes `report.html` and `trace.json`, and gives the path of the page."""
    drawn = [
        lay_out(plan, launch, findings_of(judgement, launch)) for plan, launch in paired(scenario, history)
    ]
    write_whole(folder / TRACE_FILE, trace(drawn, judgement))
    write_whole(folder / PAGE_FILE, page(scenario, judgement, drawn))
    return folder / PAGE_FILE


def link_from(folder: Path, path: Path | str) -> str:
    """The address of a file, for a page in `folder`."""
    return "./" + quote(os.fsencode(os.path.relpath(path, folder)))


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    replace_file(path, [text.encode()])
