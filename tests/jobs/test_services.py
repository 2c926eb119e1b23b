"""`services`, and `target`."""

import psutil
import pytest

from tests.jobs.helpers import launch_of, program

GREETER = {
    "services": {"greeter": f"python {program('serving.py')} ${{port.greeter}}"},
    "env": {"GREETER": "${port.greeter}"},
}


def greet_around_a_barrier():
    import os
    import socket

    import torch.distributed as dist

    def greeting():
        try:
            with socket.create_connection(("127.0.0.1", int(os.environ["GREETER"])), timeout=30) as service:
                return service.recv(5).decode()
        except ConnectionError:
            return ""

    first = greeting()
    dist.barrier()
    return [first, greeting()]


def test_a_service_is_ready_first_and_stopped_last(lab):
    run = lab.run(greet_around_a_barrier, ranks=1, **GREETER)
    assert run.ranks[0].values["result"] == ["hello", "hello"]
    service, rank = launch_of(run).processes
    assert service.exit.t > rank.exit.t
    assert not psutil.pid_exists(service.pid)


def test_a_service_is_a_target(lab):
    kill = {"do": "kill", "rank": 0, "at": "barrier", "target": "greeter"}
    run = lab.run(greet_around_a_barrier, ranks=1, faults=[kill], **GREETER)
    assert run.ranks[0].values["result"] == ["hello", ""]
    assert launch_of(run).processes[0].exit.signal == "SIGKILL"


def test_a_service_that_dies_at_start_is_shown_with_its_output(lab):
    services = {"idle": "sleep 600", "broken": "sh -c 'echo no licence >&2; exit 7' ${port}"}
    run = lab.run(command="true", services=services, check=False)
    assert run.verdict == "invalid"
    assert "service broken ended with status 7 before it was ready" in run.reasons[0]
    assert "no licence" in run.reasons[0]
    assert not any(psutil.pid_exists(process.pid) for process in launch_of(run).processes)


@pytest.mark.parametrize(("target", "checks"), [("self", ["leak"]), ("tree", [])])
def test_a_tree_is_hit_with_its_children(lab, target, checks):
    def start_child():
        import subprocess

        import torch.distributed as dist

        with subprocess.Popen(["sleep", "600"]):
            dist.barrier()

    kill = {"do": "kill", "rank": 0, "at": "barrier", "target": target}
    run = lab.run(start_child, ranks=1, faults=[kill], expect={"leak_grace": 1}, check=False)
    assert run.verdict == ("fail" if checks else "pass")
    assert [finding.check for finding in run.findings] == checks
