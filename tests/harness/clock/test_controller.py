"""The virtual clock on plain process trees."""

import json
import platform
import random
import socket
from pathlib import Path

import pytest

from tests.harness.clock import timers
from tests.harness.clock.driving import drive

APART_S = 100  # so far that no load on the machine can change the order


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_timers_of_mixed_kinds_fire_in_order_across_processes(tmp_path, seed):
    chance = random.Random(seed)
    kinds = [*timers.KINDS, *chance.choices(list(timers.KINDS), k=10)]
    periods = [
        APART_S * step + chance.randrange(1000) / 1000 for step in chance.sample(range(1, 200), len(kinds))
    ]
    processes = [[] for _ in range(chance.randint(2, 5))]
    for timer in zip(kinds, periods, strict=True):
        chance.choice(processes).append(timer)

    fired = [
        json.loads(line)
        for line in drive(tmp_path, Path(timers.__file__), json.dumps(processes)).output.splitlines()
    ]

    assert [period for _, period, _, _ in fired] == sorted(periods)
    for kind, period, *by_each_clock in fired:
        assert all(period - 1e-4 <= took < period + APART_S / 2 for took in by_each_clock), kind


def test_time_does_not_jump_while_a_thread_works(tmp_path):
    program = """
        threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
        while time.process_time() < 0.2:
            pass
        os._exit(0)
    """
    assert drive(tmp_path, program).skipped_s < 1


def test_threads_that_end_are_no_reason_for_real_time(tmp_path):
    program = """
        for _ in range(100):
            (thread := threading.Thread(target=time.sleep, args=(100,))).start()
            thread.join()
    """
    assert not [reason for reason in drive(tmp_path, program).reasons if "No such" in reason]


def test_a_wait_that_a_jump_has_shortened_ends_while_another_thread_works(tmp_path):
    program = """
        over = threading.Event()
        threading.Timer(1000.1, over.set).start()
        time.sleep(1000)
        while not over.is_set():
            pass
    """
    assert 999 < drive(tmp_path, program).skipped_s < 1001


def test_a_stopped_process_finds_its_sleep_over_when_it_is_continued(tmp_path):
    program = """
        if (child := os.fork()) == 0:
            time.sleep(500)
            os._exit(0)
        time.sleep(100)
        os.kill(child, signal.SIGSTOP)
        time.sleep(1000)
        os.kill(child, signal.SIGCONT)
        os.wait()
    """
    assert 1090 < drive(tmp_path, program).skipped_s < 1101


def test_a_signal_interrupts_a_sleep_and_the_rest_is_right(tmp_path):
    program = """
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, lambda *_: None)
        signal.alarm(5000)
        time.sleep(1000)
        print(signal.alarm(300), ctypes.CDLL(None).sleep(1000), signal.alarm(0))
    """
    assert list(map(int, drive(tmp_path, program).output.split())) == pytest.approx([4000, 700, 0], abs=20)


def test_files_are_as_old_as_the_clock_says(tmp_path):
    program = """
        open("old", "w").close()
        time.sleep(1000)
        open("new", "w").close()
        open("set", "w").close()
        os.utime("set", (time.time(), time.time()))
        time.sleep(500)
        print(*(time.time() - os.path.getmtime(name) for name in ("old", "new", "set")))
    """
    assert list(map(float, drive(tmp_path, program).output.split())) == pytest.approx(
        [1500, 500, 500], abs=20
    )


def test_data_that_the_kernel_holds_back_is_no_timeout(tmp_path):
    """Two small writes and a read meet Nagle's algorithm and a delayed acknowledgement."""
    program = """
        listener = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(listener.getsockname(), timeout=1000)
        server = listener.accept()[0]
        def serve():
            while server.recv(2, socket.MSG_WAITALL):
                server.send(b"!")
        threading.Thread(target=serve, daemon=True).start()
        for _ in range(5):
            client.send(b"a")
            client.send(b"b")
            client.recv(1)
        time.sleep(500)
    """
    assert 490 < drive(tmp_path, program).skipped_s < 501


def test_the_loops_in_torchrun_are_late_but_miss_no_heartbeat(tmp_path):
    program = """
        ctypes.CDLL(None).prctl(15, b"pt_elastic")
        heartbeats, reads_of_a_log = [], []

        def loop(times, period):
            while True:
                times.append(time.monotonic())
                time.sleep(period)

        for arguments in (heartbeats, 5), (reads_of_a_log, 0.1):
            threading.Thread(target=loop, args=arguments, daemon=True).start()
        time.sleep(300)
        print(max(b - a for a, b in zip(heartbeats, heartbeats[1:])), len(reads_of_a_log))
    """
    longest_gap_s, reads = map(float, drive(tmp_path, program).output.split())
    assert 8 < longest_gap_s < 10
    assert reads < 300


PPOLL = {"x86_64": 271, "aarch64": 73}.get(platform.machine())
BESIDE_A_LATER_TIMER = """
import subprocess
libc, long = ctypes.CDLL(None), ctypes.c_long
a, b = socket.socketpair()
{}
time.sleep(5000)
"""
IN_A_THREAD = "threading.Thread(target=lambda: {}).start()"
UNSEEN_TIMERS = {
    "interval timer": "signal.setitimer(signal.ITIMER_REAL, 100, 100)",
    "timerfd": "libc.timerfd_settime(libc.timerfd_create(1, 0), 0, (long * 4)(0, 0, 100, 0), None)",
    "timer_create": "os.execvp('timeout', ['timeout', '100', 'sleep', '5000'])",
    "SO_RCVTIMEO": "a.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, bytes((long * 2)(100, 0)));"
    + IN_A_THREAD.format("a.recv(1)"),
    "not go through libc": IN_A_THREAD.format(f"libc.syscall({PPOLL}, None, 0, (long * 2)(100, 0), None, 0)"),
    "not loaded the clock library": "cat = subprocess.Popen(['/bin/cat'], stdin=subprocess.PIPE, env={})",
    "UDP": "udp = socket.socket(type=socket.SOCK_DGRAM)",
}


@pytest.mark.parametrize("reason", UNSEEN_TIMERS)
def test_time_stays_real_beside_what_the_clock_cannot_see(tmp_path, reason):
    result = drive(tmp_path, BESIDE_A_LATER_TIMER.format(UNSEEN_TIMERS[reason]), until_obstacle=True)
    assert result.skipped_s < 1
    assert any(reason in given for given in result.reasons), result


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX], ids=["tcp", "unix"])
def test_a_peer_outside_the_run_is_no_hang(tmp_path, family):
    with socket.socket(family) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else f"\0{tmp_path}"[:100])
        listener.listen()
        program = f"""
            client = socket.socket({int(family)})
            client.connect({listener.getsockname()!r})
            client.settimeout(5000)
            client.recv(1)
        """
        result = drive(tmp_path, program, until_obstacle=True)
    assert result.skipped_s < 1
    assert any("outside the run" in reason for reason in result.reasons), result
