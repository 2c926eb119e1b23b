"""Makes a new Python process below a command join the launch, as a rank or as a launcher.

faultlab's `sitecustomize`, or `faultlab.pth`, calls `start` before the program's first line. A known launcher
or a torchrun worker joins at once. Any other process joins when it imports torch, and is left alone if it
never does. A process that joined without a rank becomes one if it calls `init_process_group`. The
descendants of a rank never join. Under `--fault-record`, `startup.recorded` calls `start_recorded` instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import mmap
import os
import site
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from faultlab.adapters import is_elastic_agent, is_launcher
from faultlab.adapters.torchrun import ROUND_VARIABLES, is_torchrun_worker
from faultlab.observe import sites, tap
from faultlab.protocol import events
from faultlab.protocol.entropy import ENTROPY_VARIABLE
from faultlab.protocol.existing_tests import FURTHER_POINTS, TEST_VARIABLE
from faultlab.protocol.plan import (
    CONTROL_SOCKET,
    FOLDER_VARIABLE,
    LAUNCHER_VARIABLE,
    OWNER_VARIABLE,
    PLAN_VARIABLE,
    SITE_FOLDER,
    STATUS_FILE,
    Plan,
)
from faultlab.rank import control, endings, entropy, nodes, passive
from faultlab.rank.control import moved_high, open_to_append
from faultlab.rank.one_test import children, functions, ports
from faultlab.rank.recording import errors, options
from faultlab.rank.recording.recorder import Recorder, map_file
from faultlab.rank.startup import imports, recorded, session
from faultlab.sandbox.paths import is_within
from faultlab.warm.import_log import LEARNED_FILE

_pytest: int | None = None  # a pid


def mark_as_pytest() -> None:
    """Mark this process as the pytest that runs an existing test. Its children can always be ranks."""
    global _pytest
    _pytest = os.getpid()
    os.register_at_fork(after_in_child=_allow_fork_to_be_a_rank)


def _allow_fork_to_be_a_rank() -> None:
    if OWNER_VARIABLE not in os.environ:
        tap.before_init[:] = [_become_rank]


def start_unless_on_path() -> None:
    """Join the launch from `faultlab.pth`, if a wrapper script has changed PYTHONPATH."""
    if os.environ.get("PYTHONPATH", "").split(os.pathsep)[0] != SITE_FOLDER:
        if _is_warm():  # A fork that was made now would miss the rest of `site`.
            run_last = site.execsitecustomize
            site.execsitecustomize = lambda: (run_last(), start())  # type: ignore[assignment]
        else:
            start()


def simulate_gpus() -> None:
    """Show a rank's child the same GPUs, although it is not observed. `faultlab.pth` calls this."""
    imports.after("torch", session.tap_torch)


def _is_warm() -> bool:
    return os.path.exists(os.path.join(os.environ[FOLDER_VARIABLE], LEARNED_FILE))


@functools.cache
def start() -> None:
    """Join the launch now, or arrange to join it once torch is imported."""
    nodes.enter()
    if path := os.environ.pop(PLAN_VARIABLE, None):  # The harness has started this script cold, as a rank.
        _restore_python_path()
        _reach_start(session.begin(Plan.read(path)))
    elif FOLDER_VARIABLE in os.environ and OWNER_VARIABLE not in os.environ:
        if _is_warm():
            from faultlab.warm import commands

            commands.warm_up_if_launcher(start)
        session.install_taps()
        _tap_multiprocessing()
        _note_generated_script()
        if TEST_VARIABLE in os.environ:
            children.install()
            ports.install()
            functions.start()
        if launch := os.environ.get(ENTROPY_VARIABLE):
            entropy.fix_below_command(launch, _program_name(), os.environ[FOLDER_VARIABLE])
        if is_launcher(_program_name()):
            _join(None, None)
        elif is_torchrun_worker() and _program_name() != "-c":
            _join_as_environment_says()
        else:
            options.install()  # A program may parse its options before it imports torch.
            imports.after("torch", _join_as_environment_says)


def start_recorded(*, is_fork: bool) -> None:
    """Begin to observe a child of a pytest that has `--fault-record`. The child has imported torch."""
    if OWNER_VARIABLE in os.environ:
        return
    tap.index_aliases()  # Otherwise each tap on files would search all of torch's modules.
    session.install_taps()
    _tap_multiprocessing()
    if is_fork:
        _allow_fork_to_be_a_rank()
    elif is_launcher(_program_name()):
        _join(None, None)
    else:
        _join_as_environment_says()


def _note_generated_script() -> None:
    """A script that is newer than the launch, and lies outside the job's folder, is not the user's file."""
    with contextlib.suppress(OSError):
        script = os.path.abspath(sys.argv[0])
        began_ns = os.stat(os.path.join(os.environ[FOLDER_VARIABLE], CONTROL_SOCKET)).st_mtime_ns
        if os.stat(script).st_mtime_ns > began_ns and not is_within(os.path.realpath(script), os.getcwd()):
            sites.note_generated(script)


def _is_in_test() -> bool:
    return TEST_VARIABLE in os.environ or bool(recorded.folder)


def _restore_python_path() -> None:
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)[2]
    if not os.environ["PYTHONPATH"]:
        del os.environ["PYTHONPATH"]


def _program_name() -> str:
    """Return the name of the script or module that this process runs, or `-c`."""
    words = sys.orig_argv[len(sys.orig_argv) - len(sys.argv) :]
    return "-c" if sys.argv[0] == "-c" or not words else os.path.basename(words[0])


def _join_as_environment_says() -> None:
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    # What an earlier test or a conftest has left in pytest's environment says nothing of these processes.
    is_stale = _is_in_test() and (_pytest is not None or "--multiprocessing-fork" in sys.orig_argv)
    if rank.isdigit() and world_size.isdigit() and not is_stale:
        _join(int(rank), int(world_size))
    else:
        _join(None, None)


def _ask_to_join(rank: int | None, world_size: int | None) -> Plan | None:
    recording = recorded.folder
    answer = (passive.ask if recording else control.ask)(
        recording or os.environ[FOLDER_VARIABLE],
        "join",
        pid=os.getpid(),
        launcher=0 if recording else int(os.environ[LAUNCHER_VARIABLE]),
        rank=rank,
        world_size=world_size,
        local_rank=os.environ.get("LOCAL_RANK"),
        round=[os.environ.get(name) for name in ROUND_VARIABLES] if is_torchrun_worker() else None,
        argv=sys.orig_argv,
        is_agent=is_elastic_agent(_program_name()),
        variables=dict(os.environ) if recording else None,  # The test may have added secrets.
    )
    return Plan.parse(answer["plan"]) if answer else None


def _join(rank: int | None, world_size: int | None) -> None:
    if not (plan := _ask_to_join(rank, world_size)):
        return
    in_test = _is_in_test()
    if in_test:  # Coverage data would go into the user's folder, once for each of hundreds of runs.
        plan = dataclasses.replace(plan, settings=dataclasses.replace(plan.settings, coverage=None))
    _report_status_at_exit(plan)
    _separate_output(plan)
    recorder = session.begin(plan)
    if in_test and plan.settings.survey and not is_launcher(_program_name()):
        from faultlab.rank.points import callables

        callables.install(recorder, list(FURTHER_POINTS))
    if rank is None:  # It may yet turn out to be a rank, or fork ranks.
        tap.before_init.append(_become_rank)
    else:
        _record_look_ups(recorder)
    _reach_start(recorder)


def _record_look_ups(recorder: Recorder) -> None:
    if _is_in_test() and recorder.settings.survey:
        from faultlab.rank.points.files import look_ups

        look_ups.record_as_calls()


@recorded.shielded()
def _become_rank(rank: int, world_size: int) -> None:
    recorder = tap.observer
    is_pytest = _pytest == os.getpid()
    if not isinstance(recorder, Recorder):  # This is a launcher's forked child.
        _join(rank, world_size)
    elif is_pytest and (world_size == 1 or threading.current_thread() is not threading.main_thread()):
        # A group with no peer cannot race, and ranks that are threads cannot be told apart.
        tap.before_init.append(_become_rank)
    elif plan := _ask_to_join(rank, world_size):
        if not is_pytest:
            os.environ[OWNER_VARIABLE] = str(plan.id)
        _record_look_ups(recorder)
        recorder.triggers.arm(plan.faults)
        session.tap_points(recorder, plan.faults)
        recorder.reach("start")


def _reach_start(recorder: Recorder) -> None:
    try:
        recorder.reach("start")
    except BaseException as injected:  # `site` would swallow the error, and run the program after all.
        endings.report_uncaught(recorder, injected)
        ctypes.pythonapi.Py_Exit(1)


def _separate_output(plan: Plan) -> None:
    """Give this process output files of its own, in place of those that it shares with its peers."""
    run_folder = os.path.dirname(os.path.realpath(plan.files))
    for fd, suffix, stream in ((1, ".stdout", sys.stdout), (2, ".stderr", sys.stderr)):
        own_file = open_to_append(plan.files + suffix)
        with contextlib.suppress(OSError, ValueError, AttributeError):  # The stream may be closed.
            stream.flush()
            if os.path.dirname(os.readlink(f"/proc/self/fd/{fd}")) == run_folder:
                os.dup2(own_file, fd)
            else:
                _copy_writes(stream, moved_high(os.dup(own_file)))
        os.close(own_file)


def _copy_writes(stream: TextIO, fd: int) -> None:
    """Copy what Python prints to `fd`. The user has redirected the stream, so it must stay where it is."""
    write = stream.write

    def write_both(text: str) -> int:
        count = write(text)
        with contextlib.suppress(OSError):
            os.write(fd, text.encode(errors="backslashreplace"))
        return count

    stream.write = write_both  # type: ignore[method-assign]


def _tap_multiprocessing() -> None:
    """Observe how the ranks end that `multiprocessing` starts, as under `torch.multiprocessing.spawn`.

    It swallows their exceptions, and ends a fork with `os._exit`. Neither may look like an exit that the
    program chose. This is called before anyone knows whether this process or its forks will be ranks.
    """
    module = "multiprocessing.process"
    imports.after(module, lambda: tap.replace(sys.modules[module].BaseProcess, "_bootstrap", _watched))


def _watched(bootstrap: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(bootstrap)
    def watched(process: Any, *args: Any, **kwargs: Any) -> int:
        process.run = functools.partial(_run_target, process.run)
        code = bootstrap(process, *args, **kwargs)
        del process.run
        functions.finish()
        if not isinstance(recorder := tap.observer, Recorder):
            return code
        if sys._getframe(2).f_code.co_name == "spawn_main":  # A real shutdown follows.
            # That calls `_shutdown` a second time, which must not reach the point `exit` again.
            threading._shutdown = threading._shutdown.__wrapped__  # type: ignore[attr-defined]
        else:
            recorder.ask("status", code=code & 0xFF)
            endings.leave(recorder, "ordinary")
        return code

    return watched


def _run_target(run: Callable[[], None]) -> None:
    try:
        run()
    except BaseException as error:
        if isinstance(recorder := tap.observer, Recorder) and (uncaught := _uncaught(error)):
            recorder.emit(events.Uncaught, **errors.describe(uncaught))
        elif isinstance(error, SystemExit):
            endings.record_exit(error.code)
        tap.hide_frames(error)
        raise


def _uncaught(error: BaseException) -> BaseException | None:
    """Return the error that ended a rank. torch's wrapper calls `sys.exit` while it handles that error."""
    if not isinstance(error, SystemExit):
        return error
    entry = errors.innermost_entry(error)
    by_torch = entry and entry.tb_frame.f_globals.get("__name__") == "torch.multiprocessing.spawn"
    return error.__context__ if by_torch else None


def _report_status_at_exit(plan: Plan) -> None:
    """Leave the exit status in a file for the harness, which is not this process's parent.

    No Python runs once the status is final. But `on_exit` calls `f(status, argument)`, which fits
    `putw(number, stream)`. The stream writes to mapped memory, so it needs no descriptor.
    """
    size = 4 * ctypes.sizeof(ctypes.c_int)
    libc = ctypes.CDLL(None)
    libc.fmemopen.restype = ctypes.c_void_p
    address = map_file(os.path.join(plan.folder, STATUS_FILE.format(plan.id)), 0, mmap.PAGESIZE)
    ctypes.memset(address, 0x80, size)
    stream = ctypes.c_void_p(libc.fmemopen(ctypes.c_void_p(address), ctypes.c_size_t(size), b"r+"))
    libc.setbuf(stream, None)
    libc.on_exit(libc.putw, stream)
    # A fork shares the mapping, so it has to write its status elsewhere.
    session.after_fork.append(lambda: libc.fseek(stream, ctypes.c_long(size // 2), os.SEEK_SET))
