"""How many pauses `--fault-flakes` tries before the one that makes a planted race fail."""

import contextlib
import shutil
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.planted.flaky_suite import RACES
from benchmarks.table import Row, finish
from faultlab.protocol.existing_tests import Request
from faultlab.search.experiments import Experiment
from faultlab.search.flakes.job import ExistingTest, PytestJob
from faultlab.search.flakes.pauses import Pauses
from faultlab.search.flakes.suite import Suite

SUITE = Path(__file__).parent / "planted" / "flaky_suite.py"
FEWEST_POINTS, MOST_PAUSES = 200, 3


def position_of(race: str, file: Path, suite: Suite) -> tuple[int, int]:
    """Return the number of the first pause under which the test fails, and how many pauses are planned."""
    root, name = str(file.parent), f"test_race[{race}]"
    request = Request(str(file), [name], ["test_race"], [], ["pytest"], root, False, root, {}, None)
    job = PytestJob(ExistingTest(name, request), suite)
    job.profile(1)
    assert job.survey
    assert job.survey.is_clean, job.survey.exception
    schedules = Pauses(job.survey, 0).systematic()
    assert len(schedules) >= FEWEST_POINTS, len(schedules)
    for position, schedule in enumerate(schedules, 1):
        job.discard(run := job.run(Experiment.of(*schedule)))
        if run.outcome == "failed":
            return position, len(schedules)
    raise AssertionError(f"no single pause makes {name} fail")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Suite(Path(folder, "runs"), 0)) as suite:
        (root := Path(folder, "suite")).mkdir()
        file = Path(shutil.copy(SUITE, root))
        found = {race.__name__: position_of(race.__name__, file, suite) for race in RACES}
    rows = [Row(f"`{race}`", f"pause {position} of {planned}") for race, (position, planned) in found.items()]
    middle = median(position for position, _ in found.values())
    finish(
        [*rows, Row("the median race", f"pause {middle:g}", f"at most {MOST_PAUSES}", middle <= MOST_PAUSES)]
    )


if __name__ == "__main__":
    main()
