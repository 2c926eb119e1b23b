"""Timelines leave out what importlib reads, and keep what the program reads itself."""

import pytest

from faultlab.report.terminal.run_report import describe
from tests.report.test_files import traced
from tests.support import fault, script

PROGRAM = """
    import pkgutil
    sys.path.append("site-packages")
    import settings, library
    pkgutil.get_data("package", "by_loader.txt")
"""
FILES = {
    "settings.py": "open('own.txt').close()",
    "site-packages/library.py": "open('by_import.txt').close()",
    **dict.fromkeys(("package/__init__.py", "package/by_loader.txt", "by_import.txt", "own.txt"), ""),
}


@pytest.fixture
def timelines(lab, tmp_path):
    """Run the program with a fault at a point, and return the rows in the terminal and the page's spans."""
    (project := tmp_path / "project").mkdir()
    for name, text in FILES.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)

    def timelines(at):
        faults = [fault("raise", 0, at)]
        run = lab.run(script(project, PROGRAM), ranks=1, cwd=project, faults=faults, check=False)
        judged = run.scenario, run.history, run.judgement
        rows = [line for line in describe(*judged, None).plain.splitlines() if "  rank 0  " in line]
        return "\n".join(rows), [event["name"] for event in traced(judged, tmp_path)["rank 0"]]

    return timelines


def test_only_the_programs_own_read_is_shown(timelines):
    rows, spans = timelines("read:none")
    assert "read own.txt" in rows
    assert "by_" not in rows
    assert [name for name in spans if name.startswith("read:")] == ["read:own.txt"]


def test_a_read_by_importlib_is_shown_if_a_fault_fires_at_it(timelines):
    _, spans = timelines("read:*/by_loader.txt")
    assert "read:package/by_loader.txt" in spans
