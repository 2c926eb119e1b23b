"""The page of an audit: the answers, each bug, and a map of the points with links to their runs."""

from __future__ import annotations

from typing import NamedTuple

from faultlab.audit.audit import Audit
from faultlab.audit.results import Result
from faultlab.grouping import grouped
from faultlab.report import audits
from faultlab.report.html.page import link_from, render, write_whole
from faultlab.report.text import PAGE_FILE

_CLASSES = {"pass": "pass", "fail": "fail", "warning": "warning", "not tested": "invalid"}


class _Row(NamedTuple):
    point: str
    site: str
    cells: list[list[Result]]  # by question


def write_page(audit: Audit) -> None:
    results = sorted(audit.results, key=lambda result: result.probe.position)
    questions = [one for one in audit.questions if any(result.probe.question == one for result in results)]
    rows = [
        _Row(
            own[0].probe.point,
            own[0].probe.site,
            [[r for r in own if r.probe.question == q] for q in questions],
        )
        for own in grouped(results, lambda result: (result.probe.point, result.probe.site))
    ]
    page = render(
        "audit.html",
        styles=["map.css", "audit.css"],
        audit=audit,
        words=audits,
        classes=_CLASSES,
        questions=questions,
        rows=rows,
        page_file=PAGE_FILE,
        link=lambda path: link_from(audit.folder, path),
    )
    write_whole(audit.folder / audits.AUDIT_PAGE, page)
