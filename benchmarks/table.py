"""The rows that a benchmark prints."""

import sys
from dataclasses import dataclass


@dataclass
class Row:
    what: str
    measured: str
    target: str = ""
    met: bool = True


def finish(rows: list[Row]) -> None:
    """Prints the rows as Markdown, and exits with 1 if a target was missed."""
    print("| What | Measured | Target |\n|---|---|---|")
    for row in rows:
        print(f"| {row.what} | {row.measured} | {row.target}{'' if row.met else ' (MISSED)'} |")
    sys.exit(0 if all(row.met for row in rows) else 1)
