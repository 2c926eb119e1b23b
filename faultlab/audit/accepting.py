"""Matches the symptoms of an audit against the entries of a scenario's `audit.accept`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from faultlab.scenario import Acceptance
from faultlab.search.experiments import Symptom
from faultlab.wording import source_text


def entry_for(entries: Iterable[Acceptance], symptom: Symptom) -> Acceptance | None:
    """Return the first entry that accepts a symptom."""
    return next((entry for entry in entries if accepts(entry, symptom)), None)


def accepts(entry: Acceptance, symptom: Symptom) -> bool:
    """Return whether the code is the entry's, and `match` occurs in the message or in the line to change."""
    first = next(iter(symptom.findings), None)
    if entry.code != (symptom.code or (first.code if first else "")):
        return False
    texts = symptom.message, source_text(first.site, first.library) if first else "", symptom.site
    return any(re.search(entry.match or "", text) for text in texts)
