"""Nothing outlives a run, and what outlives its rank is reported."""

import os
import subprocess
import time

import pytest

from faultlab.system.linux import is_running
from tests.support import checks_of, results


def forked():
    if pid := os.fork():
        return pid
    os.setsid()
    time.sleep(1000)
    return os._exit(0)


CHILDREN = {
    "forked": forked,
    "own session": lambda: os.posix_spawnp("setsid", ["setsid", "sleep", "1000"], os.environ),
    "no environment": lambda: os.posix_spawnp("sleep", ["sleep", "1000"], {}),
    "grandchild": lambda: int(subprocess.check_output("setsid sleep 1000 >/dev/null & echo $!", shell=True)),
}


@pytest.mark.parametrize("kind", CHILDREN)
def test_a_child_that_stays_is_blamed_on_its_rank_and_ended(lab, kind):
    run = lab.run(lambda rank: rank and CHILDREN[kind](), expect={"leak_grace": "200ms"}, check=False)
    assert (checks_of(run), run.findings[0].culprits) == ({"leak"}, (1,))
    assert not is_running(results(run)[1])


def test_a_child_that_goes_within_the_grace_is_no_leak(lab):
    assert (
        lab.run(lambda: os.posix_spawnp("sleep", ["sleep", "0.5"], {}), expect={"leak_grace": 60}).findings
        == ()
    )


def test_an_ignored_leak_is_still_ended(lab):
    assert not any(map(is_running, results(lab.run(forked, expect={"ignore": ["leak"]}))))
