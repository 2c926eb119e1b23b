from pathlib import Path

from faultlab.runner.case import Case
from faultlab.scenario import build
from faultlab.search.hunt import Hunt
from faultlab.search.scope import scope_of
from faultlab.search.sweep import Sweep

PROGRAMS = Path(__file__).with_name("programs.py")


def case_of(program, out, **keys):
    return Case(
        build({"name": program, "run": f"programs.py:{program}"} | keys, here=PROGRAMS.parent)[0], out=out
    )


def swept(case, do, at=(), *, confirm=False, **options):
    sweep = Sweep(case, scope_of(do, at, ()), seed=1, **options)
    sweep.run(confirm=confirm)
    return sweep


def hunted(case, do, at=(), *, confirm=False, seed=1, **options):
    hunt = Hunt(case, scope_of(do, at, ()), seed=seed, **options)
    hunt.run(confirm=confirm)
    return hunt


def run_folders(folder):
    return sorted(path.parent for path in folder.rglob("result.json"))
