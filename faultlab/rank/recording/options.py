"""Records the job's command-line options as the job parses them."""

from __future__ import annotations


def install() -> None:
    """Tap the parsers. This runs in every observed process of a survey, before the program."""
