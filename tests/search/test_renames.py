"""A fault at a file still fires once the program saves that file under another name, and renames it."""

import pytest

from tests.support import script

JOB = """
    import shutil, tempfile
    dist.init_process_group("gloo")
    if os.path.exists("out/state.pt"):
        torch.load("out/state.pt")
    os.makedirs("out", exist_ok=True)
    for step in range(3):
        dist.barrier()
        state = torch.full([99], step)
        if RANK == 0:
            print(step, file=open("log.txt", "a"))
            {}
    dist.barrier()
    dist.destroy_process_group()
"""
IN_PLACE = 'torch.save(state, "out/state.pt")'
RANDOM_NAME = 'torch.save(state, name := os.urandom(6).hex()); os.replace(name, "out/state.pt")'
FOLDER = """torch.save(state, (new := tempfile.mkdtemp(dir=".")) + "/state.pt"); \
os.rename("out", "old"); os.rename(new, "out"); shutil.rmtree("old")"""
KILL = {"do": "kill", "rank": 0, "at": "write:out/state.pt", "nth": 2, "bytes": 500}


@pytest.fixture
def run_with(lab, tmp_path):
    def run(save, fault=KILL):
        program = script(tmp_path, JOB.format(save))
        expect = {"complete_on_success": False}
        keys = {"cwd": tmp_path, "copy_cwd": True, "expect": expect, "then": [{"expect": expect}]}
        return lab.run(program, faults=[fault], check=False, **keys)

    return run


def test_the_unfixed_program_fails_as_it_did(run_with):
    run = run_with(IN_PLACE)
    assert (run.verdict, run.scenario.faults[0].at) == ("fail", KILL["at"])


@pytest.mark.parametrize("save", [RANDOM_NAME, FOLDER], ids=["file", "folder"])
def test_the_fixed_program_is_killed_in_the_same_save_and_passes(run_with, save):
    run = run_with(save)
    (firing,) = run.history.launches[0].firings
    barriers = [call for call in firing.process.calls if call.op == "barrier"]
    assert (run.verdict, len(barriers), "log.txt" in firing.call.op) == ("pass", 2, False)


def test_a_file_that_is_renamed_before_its_removal_is_followed_too(run_with):
    run = run_with(FOLDER, {"do": "kill", "rank": 0, "at": "remove:out/state.pt"})
    assert run.history.launches[0].firings[0].call.op == "remove:old/state.pt"


def test_a_file_that_never_gets_the_name_is_not_taken_for_it(run_with):
    run = run_with(RANDOM_NAME.replace("out/state.pt", "out/other.pt"))
    assert (run.verdict, run.scenario.faults[0].at) == ("invalid", KILL["at"])
