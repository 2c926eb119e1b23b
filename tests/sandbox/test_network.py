"""A job reaches its own sockets, and what the user has allowed. Every server here is the test's own."""

import contextlib
import json
import os
import select
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support import fault, results


@pytest.fixture
def servers(tmp_path):
    """A database, a metrics collector and two daemons of the user's."""
    with contextlib.ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        named, abstract = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
        folder = os.open(tmp_path, os.O_PATH)
        stack.callback(os.close, folder)
        named.bind(f"/proc/self/fd/{folder}/daemon")
        abstract.bind(f"\0faultlab-test-{os.getpid()}")
        named.listen()
        abstract.listen()
        yield tcp, udp, named, abstract


def attempts(servers, tmp_path):
    tcp, udp, _, abstract = (server.getsockname() for server in servers)
    return f"""
        datagrams = lambda: socket.socket(type=socket.SOCK_DGRAM)
        attempts = {{
            "tcp": lambda: socket.create_connection({tcp}),
            "by name": lambda: socket.create_connection(("localhost", {tcp[1]})),
            "any address": lambda: socket.create_connection(("0.0.0.0", {tcp[1]})),
            "shell": lambda: subprocess.check_call(["bash", "-c", "echo > /dev/tcp/127.0.0.1/{tcp[1]}"]),
            "sendto": lambda: datagrams().sendto(b"!", {udp}),
            "sendmsg": lambda: datagrams().sendmsg([b"!"], [], 0, {udp}),
            "connected udp": lambda: datagrams().connect({udp}),
            "unix": lambda: (os.chdir({str(tmp_path)!r}), socket.socket(socket.AF_UNIX).connect("daemon")),
            "abstract": lambda: socket.socket(socket.AF_UNIX).connect({abstract}),
        }}
        worked = []
        for name, attempt in attempts.items():
            try:
                attempt()
            except (OSError, subprocess.CalledProcessError):
                continue
            worked.append(name)
        return worked
    """


def reached(servers):
    return [server in select.select(servers, [], [], 0)[0] for server in servers]


def test_no_server_of_the_users_is_reached_and_each_is_named(user, servers, tmp_path):
    case = user.function(attempts(servers, tmp_path))
    run = user.run(case)
    assert (results(run), reached(servers)) == ([[]], [False] * 4)
    tcp, udp = (server.getsockname()[1] for server in servers[:2])
    assert {one.target for one in run.history.launches[0].refusals} == {
        *(f"127.0.0.1:{tcp}", f"0.0.0.0:{tcp}", f"127.0.0.1:{udp}"),
        *(str(tmp_path / "daemon"), f"@faultlab-test-{os.getpid()}"),
    }


def test_an_exception_allows_only_its_own_address(user, servers, tmp_path):
    sandbox = {"network": f"localhost:{servers[0].getsockname()[1]}", "write": str(tmp_path / "daemon")}
    run = user.run(user.function(attempts(servers, tmp_path), sandbox=sandbox))
    assert results(run) == [["tcp", "by name", "any address", "shell", "unix"]]
    assert reached(servers) == [True, False, True, False]


@pytest.mark.parametrize("keys", [{"sandbox": {"network": "all"}}, {"sandbox": False, "copy_cwd": True}])
def test_all_can_be_allowed(user, servers, tmp_path, keys):
    (worked,) = results(user.run(user.function(attempts(servers, tmp_path), **keys)))
    assert (len(worked), reached(servers)) == (9, [True] * 4)


def test_a_failure_after_a_refused_connection_names_the_flag(user, servers):
    host, port = servers[0].getsockname()
    run = user.run(user.function(f"socket.create_connection({(host, port)})"), "invalid")
    assert f"--allow-network {host}:{port}" in run.refusal


def test_the_jobs_own_sockets_work_and_a_closed_port_is_its_own_failure(user):
    body = """
        server, unbound = socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)
        socket.create_connection(address := server.getsockname())
        unbound.bind(f"\\0own-{os.getpid()}")
        unbound.listen()
        socket.socket(socket.AF_UNIX).connect(unbound.getsockname())
        receiver = socket.socket(type=socket.SOCK_DGRAM)
        receiver.bind(("127.0.0.1", 0))
        socket.socket(type=socket.SOCK_DGRAM).sendto(b"!", receiver.getsockname())
        assert receiver.recv(1) == b"!"
        server.close()
        socket.create_connection(address)
    """
    case = user.function(body)
    assert "ConnectionRefusedError" in user.run(case, "fail").findings[0].message
    assert case.warnings() == []


def test_network_faults_and_the_virtual_clock_work_in_the_sandbox(user):
    body = "import time; dist.all_reduce(torch.ones(1)); time.sleep(1000); dist.barrier()"
    faults = [fault("latency", by=0.01)]
    case = user.function(body, ranks=2, faults=faults, clock="virtual", time_limit=2000, comm_timeout=1500)
    assert user.run(case).to_json()["clock"]["skipped"] > 990
    assert case.warnings() == []


def test_a_model_that_is_not_cached_is_no_bug_of_the_jobs(user, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    body = """
        class LocalEntryNotFoundError(FileNotFoundError): ...
        if os.environ.get("HF_HUB_OFFLINE"):
            raise LocalEntryNotFoundError("outgoing traffic has been disabled")
    """
    assert "--allow-network huggingface.co" in user.run(user.function(body), "invalid").refusal


# A machine of its own: two remote hosts, and a name server that gives their addresses in turn.
ELSEWHERE = """
import itertools, json, socket, subprocess, sys, threading
subprocess.run("ip link set lo up && mount --bind resolv.conf /etc/resolv.conf", shell=True, check=True)
resolver, asked = socket.socket(type=socket.SOCK_DGRAM), []
resolver.bind(("127.0.0.53", 53))

def answer():
    for last in itertools.cycle((1, 2)):
        query, sender = resolver.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        asked.append(question[1 : 1 + question[0]].decode())
        record = b"\\xc0\\x0c\\0\\1\\0\\1\\0\\0\\0\\0\\0\\4" + bytes([192, 0, 2, last + len(asked)])
        has = question[-3] == 1
        header = query[:2] + bytes([0x81, 0x80, 0, 1, 0, has, 0, 0, 0, 0])
        resolver.sendto(header + question + record * has, sender)

threading.Thread(target=answer, daemon=True).start()
done = subprocess.run([sys.executable, "-m", "faultlab", "run", "--json", *sys.argv[1:]], capture_output=True)
print(json.dumps([json.loads(done.stdout), done.stderr.decode(), asked]))
"""
CONNECTING = """
import socket, torch.distributed as dist
dist.init_process_group("gloo")
for host in ("store.example", "tracker.example", "192.0.2.200"):
    try:
        socket.create_connection((host, 443))
    except OSError:  # No host has a route here.
        pass
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_remote_host_is_refused_by_its_name_unless_it_is_allowed(user):
    isolated = ["unshare", "--map-root-user", "--net", "--mount"]
    if not shutil.which("ip") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("needs `ip`, and a network namespace")
    (user.project / "resolv.conf").write_text("nameserver 127.0.0.53\n")
    (user.project / "job.py").write_text(CONNECTING)
    words = ["-n", "1", "--allow-network", "store.example:443", "--", "job.py"]
    output = subprocess.check_output([*isolated, sys.executable, "-c", ELSEWHERE, *words])
    result, warnings, asked = json.loads(output)
    assert result["verdict"] == "pass"
    assert "connect to 192.0.2.200:443 and tracker.example (" in warnings
    assert ("store" in asked, "tracker" in asked) == (True, False)
