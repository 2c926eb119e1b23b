import gc
import socket
import sys
import types

import pytest
import torch
import torch.distributed as dist

from faultlab.c10d import census
from faultlab.c10d.holders import holders
from tests.recovery.ranks import passes, until

PROGRAMS = {
    "group = dist.new_group()": "a process group (global `group` of program)",
    "works = [dist.barrier(async_op=True)]": "a Work (global `works[0]` of program)",
    "store = dist.group.WORLD.get_group_store()": "a store (global `store` of program)",
    "state = Namespace(parts={'model': DDP(torch.nn.Linear(1, 1))})": (
        "a DDP module (global `state.parts['model']` of program)"
    ),
    "mesh = dist.device_mesh.init_device_mesh('cpu', (1,))": "a DeviceMesh (global `mesh` of program)",
    "def step(group=dist.group.WORLD): ...": (
        "a default argument (in program, bound when that function was defined)"
    ),
    "try: dist.broadcast(torch.ones(1), src=3)\nexcept RuntimeError as error: last = error": (
        "a caught RuntimeError, through its traceback (global `last` of program)"
    ),
}


def hold(job, source):
    program = sys.modules["program"] = types.ModuleType("program")
    vars(program).update(__file__="/program.py", torch=torch, dist=dist, Namespace=types.SimpleNamespace)
    program.DDP = torch.nn.parallel.DistributedDataParallel
    job.init()
    exec(source, vars(program))
    dist.destroy_process_group()
    gc.freeze()
    assert holders() == [PROGRAMS[source]], holders()


@pytest.mark.parametrize("source", PROGRAMS, ids=range(len(PROGRAMS)))
@pytest.mark.slow
def test_the_holder_is_named_also_in_a_frozen_heap(tmp_path, source):
    passes(hold, tmp_path, source, ranks=1)


def live_and_die(job):
    assert census.native_threads() == []
    job.init("tcp")
    until(lambda: len(census.native_threads()) == 4)
    assert census.native_threads() == [
        "gloo_tcp_loop",
        "pt_gloo_runloop",
        "pt_gloo_runloop",
        "pt_tcpstore_uv",
    ]
    assert "destroy_process_group() has not removed the default group" in holders()[0]
    kept = dist.group.WORLD
    dist.destroy_process_group()
    assert holders()[0].startswith("a process group (variable `kept` of live_and_die(), test_holders.py:")
    del kept
    assert census.native_threads() == [], "the search must not prolong a life"
    assert holders() == []


def test_the_census_and_the_holders_follow_a_groups_life(tmp_path):
    passes(live_and_die, tmp_path, ranks=1)


def test_a_socket_and_its_ports_are_found():
    with socket.create_server(("127.0.0.1", 0)) as server:
        fd = server.fileno()
        assert census.port_at(fd, "getsockname") == server.getsockname()[1]
        assert census.port_at(fd, "getpeername") is None
        inode = census.sockets()[fd]
    assert inode not in census.sockets().values()
