"""Which processes are attempts of one rank."""

import pytest

from tests.history.builder import Story
from tests.support import checks_of, launch_of, script

BROKEN_RANK_0 = """
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
sys.exit(3 * (RANK == 0))
"""
# Under a launcher's name for its run, a process joins as a rank without importing torch.
START = "export TORCHELASTIC_RUN_ID=x; start() { RANK=$1 LOCAL_RANK=$2 WORLD_SIZE=$3 python $4; }; "


def attempts(lab, tmp_path, shell):
    """Return the rank and attempt of each process that is judged."""
    (tmp_path / "idle.py").write_text("")
    # Each goes on until both have started.
    (tmp_path / "both.py").write_text(
        "import os, time\nos.mkdir(f'up-{os.getpid()}')\n"
        "while sum(name.startswith('up-') for name in os.listdir()) < 2:\n    time.sleep(0.01)\n"
    )
    run = lab.run(command=[["bash", "-c", START + shell]], cwd=str(tmp_path), check=False)
    return [(rank.rank, rank.attempt) for rank in run.ranks]


@pytest.mark.parametrize(
    ("shell", "judged"),
    [
        ("start 0 0 2 idle.py; start 1 0 2 idle.py", [(0, 1), (1, 1)]),
        ("for r in 0 1 1 0; do start $r 0 2 idle.py; done", [(0, 2), (1, 2)]),
        ("start 1 0 2 idle.py; start 0 0 1 idle.py", [(0, 2)]),
        ("GROUP_RANK=1 start 1 0 2 idle.py; GROUP_RANK=0 start 0 0 2 idle.py", [(0, 2)]),
        ("start 0 0 1 both.py & start 0 0 1 both.py; wait", [(0, 1), (0, 1)]),
    ],
    ids=["equal local ranks", "restarted", "shrunk", "renumbered", "two jobs"],
)
@pytest.mark.slow
def test_who_continues_whom(lab, tmp_path, shell, judged):
    assert attempts(lab, tmp_path, shell) == judged


@pytest.mark.slow
def test_each_of_the_ranks_that_share_a_local_rank_is_judged(lab, tmp_path):
    path = script(tmp_path, BROKEN_RANK_0)
    shell = f"for r in 0 1; do RANK=$r LOCAL_RANK=0 python {path} & done; wait"
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "${port}"}
    run = lab.run(command=[["bash", "-c", shell]], env=env, check=False)
    assert (checks_of(run), run.findings[0].ranks) == ({"outcome"}, (0,))
    assert sorted(rank.name for rank in launch_of(run).ranks) == ["rank 0", "rank 1"]


@pytest.mark.parametrize(("restarted", "judged"), [(False, [0, 1]), (True, [1])])
def test_a_history_that_records_no_identities(restarted, judged):
    story = Story(0)
    first = story.process("rank", "rank 0", rank=0, world_size=2, launcher=0, slot=0)
    if restarted:
        story.exit(first, 1)
    story.process("rank", "rank 1 (attempt 2)", rank=1, world_size=2, launcher=0, slot=0, attempt=2)
    assert [process.rank for process in story.launch().last_attempts] == judged
