from pathlib import Path

from faultlab.report.searches import SweepMap
from faultlab.runner.case import Case
from faultlab.scenario import build
from faultlab.search.arrivals import scope_of
from faultlab.search.hunt import hunt
from faultlab.search.sweep import sweep

PROGRAMS = Path(__file__).with_name("programs.py")


def case_of(program, out, **keys):
    return Case(
        build({"name": program, "run": f"programs.py:{program}"} | keys, here=PROGRAMS.parent)[0], out=out
    )


def swept(case, do, at=(), *, confirm=False, **options):
    search = sweep(case, scope_of(do, at, ()), seed=1, **options)
    search.run(confirm=confirm)
    return search


def hunted(case, do, at=(), *, confirm=False, seed=1, **options):
    search = hunt(case, scope_of(do, at, ()), seed=seed, **options)
    search.run(confirm=confirm)
    return search


def cells(search):
    return SweepMap.of(search).cells


def run_folders(folder):
    return sorted(path.parent for path in folder.rglob("result.json"))
