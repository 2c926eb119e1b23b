"""Waits in many ways at once: `timers.py JSON`, with a list of (kind, seconds) for each process."""

import asyncio
import contextlib
import ctypes
import json
import multiprocessing
import os
import platform
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
import time

libc = ctypes.CDLL(None)


def timespec(seconds):
    return (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 1e9))


def on_queue(seconds):
    with contextlib.suppress(queue.Empty):
        queue.Queue().get(timeout=seconds)


def on_socket(seconds):
    ours, _theirs = socket.socketpair()
    ours.settimeout(seconds)
    with contextlib.suppress(TimeoutError):
        ours.recv(1)


def on_condition(seconds):
    condition, mutex = ctypes.create_string_buffer(64), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    assert libc.pthread_cond_timedwait(condition, mutex, timespec(time.time() + seconds)) == 110


def on_mutex(seconds):
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    assert libc.pthread_mutex_timedlock(mutex, timespec(time.time() + seconds)) == 110


def on_futex(seconds):
    number, wait_bitset = {"x86_64": 202, "aarch64": 98}[platform.machine()], 9
    libc.syscall(
        number, ctypes.byref(ctypes.c_int()), wait_bitset, 0, timespec(time.monotonic() + seconds), None, -1
    )


def on_alarm(seconds):
    """In a process of its own, which is blocked in a call that a signal with SA_RESTART would resume."""
    code = f"""if True:
        import os, signal
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
        signal.setitimer(signal.ITIMER_REAL, {seconds})
        os.read(os.pipe()[0], 1)"""
    subprocess.run([sys.executable, "-IS", "-c", code], check=True)


def with_signals_blocked(seconds):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.sigtimedwait(signal.valid_signals() - {signal.SIGCHLD}, seconds)


KINDS = {
    "sleep": time.sleep,
    "event": lambda seconds: threading.Event().wait(seconds),
    "queue": on_queue,
    "semaphore": lambda seconds: multiprocessing.get_context("fork").Semaphore(0).acquire(timeout=seconds),
    "asyncio": lambda seconds: asyncio.run(asyncio.sleep(seconds)),
    "select": lambda seconds: select.select([], [], [], seconds),
    "poll": lambda seconds: select.poll().poll(seconds * 1000),
    "ppoll": lambda seconds: libc.ppoll(None, 0, timespec(seconds), None),
    "socket": on_socket,
    "condition": on_condition,
    "mutex": on_mutex,
    "futex": on_futex,
    "alarm": on_alarm,
    "sigtimedwait": with_signals_blocked,
    "shell": lambda seconds: subprocess.run(["sleep", str(seconds)], check=True),
}


def wait(kind, seconds):
    began = time.monotonic(), time.time()
    KINDS[kind](seconds)
    took = time.monotonic() - began[0], time.time() - began[1]
    os.write(1, json.dumps([kind, seconds, *took]).encode() + b"\n")


if __name__ == "__main__":
    for timers in json.loads(sys.argv[1]):
        if os.fork() == 0:
            for timer in timers:
                threading.Thread(target=wait, args=timer).start()
            sys.exit()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
