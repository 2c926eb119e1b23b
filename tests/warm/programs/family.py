"""Starts Python children in many ways, and prints what they and it can see of each other."""

import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path


def facts():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    environ = Path("/proc/self/environ").read_text().split("\0")
    fds = [fd for fd in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{fd}")]
    return {
        "cmdline": Path("/proc/self/cmdline").read_text(),
        "argv": [sys.argv, sys.orig_argv, sys.executable, __name__, __file__],
        "path": [entry.replace(os.getcwd(), ".") for entry in sys.path],
        "status": [status[name] for name in ("Name", "Umask", "SigBlk", "Cpus_allowed", "Threads")],
        "ignored": [n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN],
        "variables": sorted(os.environ),
        "given": [os.environ.get("GIVEN"), [entry for entry in environ if entry.startswith("GIVEN")]],
        "parent": os.getppid() == int(os.environ.get("PARENT", os.getppid())),
        "main thread": threading.main_thread().native_id == os.getpid(),
        "leads": [os.getpgrp() == os.getpid(), os.getsid(0) == os.getpid()],
        "group": os.getpgrp() == os.getpgid(os.getppid()),
        "cwd": os.path.basename(os.getcwd()),
        "fds": sorted(fd for fd in fds if fd < 100),
        "has torch": "torch" in sys.modules,
    }


def is_a_fork():
    return "libtorch" in Path("/proc/self/maps").read_text()


def child(*words, options=(), **keys):
    keys = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True} | keys
    process = subprocess.Popen([sys.executable, *options, __file__, *words], **keys)
    forks.append(json.loads(process.stdout.readline()))
    return process


def report(name, process, given=""):
    with process:
        if given:
            process.stdin.write(given)
        process.stdin.close()
        print(name, process.stdout.read().strip(), process.wait())


def send_facts(connection):
    connection.send([is_a_fork(), {k: v for k, v in facts().items() if k not in ("cmdline", "argv", "fds")}])
    sys.exit(7)


def start_children():
    os.environ["PARENT"] = str(os.getpid())
    report("plain", child("facts"))
    os.mkdir("inner")
    os.dup2(0, 40)
    os.umask(0o027)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    keys = {"env": os.environ | {"GIVEN": "é=1"}, "cwd": "inner", "pass_fds": [40], "start_new_session": True}
    report("changed", child("facts", options=["-u"], **keys))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    report("inherits", child("facts", close_fds=False))
    for code in ("sys.exit(3)", "sys.exit('text')", "1 / 0", "os._exit(4)", "raise KeyboardInterrupt"):
        report(code, child("run", stderr=subprocess.STDOUT), code)
    for number in (signal.SIGTERM, signal.SIGKILL):
        process = child("run")
        process.send_signal(signal.SIGSTOP)
        print("stopped", os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]))
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        report(number.name, process)
    ours, theirs = multiprocessing.Pipe()
    spawned = multiprocessing.get_context("spawn").Process(target=send_facts, args=[theirs])
    spawned.start()
    fork, seen = ours.recv()
    forks.append(fork)
    spawned.join()
    print("spawned", seen, spawned.exitcode)


def start_unfit_children():
    report("options", child("run", options=["-O"]), "print(__debug__)")
    report("hash seed", child("run", env=os.environ | {"PYTHONHASHSEED": "1"}), "print(hash('a'))")
    report("torch", child("run", env=os.environ | {"OMP_NUM_THREADS": "2"}))
    report("preexec", child("run", preexec_fn=os.setsid), "print(os.getsid(0) == os.getpid())")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))
    report("limits", child("run"), "print(resource.getrlimit(resource.RLIMIT_FSIZE))")
    try:
        os.wait()
    except ChildProcessError:
        print("no child is left")
    report("after waiting for all", child("run"))


forks = []
if __name__ == "__main__":
    if sys.argv[1] in ("facts", "run"):
        print(json.dumps(is_a_fork()), flush=True)
        print(facts()) if sys.argv[1] == "facts" else exec(sys.stdin.read())
    else:
        print("itself", facts())
        start_children() if sys.argv[1] == "fit" else start_unfit_children()
        print(json.dumps([is_a_fork(), forks]))
