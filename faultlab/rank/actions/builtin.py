"""The actions that faultlab comes with. The table in `faultlab.protocol.actions` names each function."""

from __future__ import annotations

import builtins
import ctypes
import errno
import os
import pkgutil
import sys
from time import sleep

from faultlab.observe import library
from faultlab.protocol import events
from faultlab.protocol.plan import INJECTED_MESSAGE
from faultlab.protocol.points import path_of
from faultlab.rank import control_thread, endings
from faultlab.rank.actions.context import ActionContext
from faultlab.rank.recording import errors


def delay(action: ActionContext) -> None:
    try:
        sleep(action.fault.options["duration"])
    finally:
        action.recorder.emit(events.FaultOver, index=action.fault.index)


def hold(action: ActionContext) -> None:
    """Block until the harness answers. It sees all ranks, so it decides when the thread goes on."""
    recorder, duration, answer = action.recorder, action.fault.options["duration"], {}
    try:
        answer = recorder.ask("hold", duration=duration, spare=control_thread.spare_s(recorder))
    finally:
        recorder.emit(events.FaultOver, index=action.fault.index, ended_by=answer.get("ended_by"))


def hang(action: ActionContext) -> None:
    """Lock one mutex twice. As in a real hang, no signal interrupts that, so no Python handler runs."""
    libc = ctypes.PyDLL(None) if action.fault.options["gil"] else ctypes.CDLL(None)
    mutex = ctypes.create_string_buffer(64)
    while True:
        libc.pthread_mutex_lock(mutex)


def raise_error(action: ActionContext) -> None:
    name = action.fault.options["error"]
    try:
        error = _exception_class(name)(action.fault.options["message"] or INJECTED_MESSAGE)
        if not isinstance(error, BaseException):
            raise TypeError("it is not an exception")
    except Exception as problem:
        action.recorder.emit(events.Blind, reason=f"`error: {name}` could not be raised: {problem}")
        return
    raise errors.note_injected(error)


def _exception_class(name: str) -> type[BaseException]:
    """Look a name up among the builtins, in the script, in torch.distributed, and then as a dotted path."""
    homes = (builtins, sys.modules.get("__main__"), sys.modules.get("torch.distributed"))
    found = next((getattr(home, name) for home in homes if hasattr(home, name)), None)
    return found or pkgutil.resolve_name(name)  # type: ignore[no-any-return]


def io_error(action: ActionContext) -> None:
    """Raise an OSError. If a library is doing the I/O, its tap turns that into the library's own error."""
    name, call = action.fault.options["errno"], action.call
    assert call, "the scenario's rules tie this action to a file operation"
    action.recorder.emit(events.FileFailed, call=call.n, error=name)
    number = getattr(errno, name)
    paths = [path_of(call.op)] if action.fault.bytes is None else []  # A failed `write` names no file.
    raise errors.note_injected(OSError(number, os.strerror(number), *paths))


def replace_call(action: ActionContext) -> None:
    """Mark the call for `skip` or `timeout`. The tap that saw the call knows what to do in its place."""
    assert action.call, "the scenario's rules tie these actions to a call"
    action.call.instead = action.fault.effect.replaces_call


def corrupt(action: ActionContext) -> None:
    """Pass the fault to the tap that saw the call, which knows the call's tensors."""
    assert action.call, "the scenario's rules tie this action to a call"
    if action.call.corrupt_output:
        action.call.corrupt_output(action.fault)
    else:
        action.call.corruptions += (action.fault,)


def abort(action: ActionContext) -> None:
    via, scope = action.fault.options["via"], action.fault.options["scope"]
    found = library.current.abortable(action.call, scope=scope, via=via)
    if found is None:
        action.recorder.emit(events.Blind, reason=f"the abort found no {scope} to abort")
        return
    # The abort is recorded here, since the program may have replaced torch's abort, and with it the tap.
    action.recorder.aborting(via, found.group, action.call if scope == "work" else None, action.fault.index)
    try:
        found.abort()
    except Exception as error:  # This error is faultlab's own, so the program must not see it.
        action.recorder.emit(events.Blind, reason=f"the abort could not be carried out: {error}")


def forced_exit(action: ActionContext) -> None:
    options = action.fault.options
    if options["cleanup"] and library.current.is_loaded:
        endings.tear_down_and_exit(action.recorder, "injected", options["code"], options["grace"])
    endings.leave(action.recorder, "injected")
    os._exit(options["code"])
