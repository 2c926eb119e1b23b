"""`do: delay`

`do: hold`. The harness sees all ranks, so it decides when the thread goes on.

`do: hang`

`do: raise`

`do: io_error`. The tap of a library turns this error into the library's own.

`do: skip` and `do: timeout`. The tap that saw the call knows what to do in its place.

`do: corrupt`. The tap that saw the call knows its tensors.

`do: abort`

`do: exit`
"""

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
from faultlab.rank import endings
from faultlab.rank.actions.context import ActionContext
from faultlab.rank.liveness import spare_s
from faultlab.rank.recording import errors


def delay(action: ActionContext) -> None:
    try:
        sleep(action.fault.options["duration"])
    finally:
        action.recorder.emit(events.FaultOver, index=action.fault.index)


def hold(action: ActionContext) -> None:
    recorder, answer = action.recorder, {}
    try:
        answer = recorder.ask("hold", duration=action.fault.options["duration"], spare=spare_s(recorder))
    finally:
        recorder.emit(events.FaultOver, index=action.fault.index, ended_by=answer.get("ended_by"))


def hang(action: ActionContext) -> None:
    """Takes one mutex twice. No signal interrupts that, so no Python handler runs here, as in a real hang."""
    libc = ctypes.PyDLL(None) if action.fault.options["gil"] else ctypes.CDLL(None)
    mutex = ctypes.create_string_buffer(64)
    while True:
        libc.pthread_mutex_lock(mutex)


def raise_error(action: ActionContext) -> None:
    name = action.fault.options["error"]
    message = action.fault.options["message"] or INJECTED_MESSAGE
    try:
        error = _find(name)(message)
        if not isinstance(error, BaseException):
            raise TypeError("it is not an exception")
    except Exception as problem:
        action.recorder.emit(events.Blind, reason=f"`error: {name}` could not be raised: {problem}")
        return
    errors.note_injected(error)
    raise error


def _find(name: str) -> type[BaseException]:
    """A bare name is a builtin, the script's own, or torch.distributed's."""
    homes = (builtins, sys.modules.get("__main__"), sys.modules.get("torch.distributed"))
    found = next((getattr(home, name) for home in homes if hasattr(home, name)), None)
    return found or pkgutil.resolve_name(name)  # type: ignore[no-any-return]


def io_error(action: ActionContext) -> None:
    name, call = action.fault.options["errno"], action.call
    assert call, "a scenario gives it a file operation"
    action.recorder.emit(events.FileFailed, call=call.n, error=name)
    number = getattr(errno, name)
    names = [path_of(call.op)] if action.fault.bytes is None else []  # a failed `write` names no file
    raise errors.note_injected(OSError(number, os.strerror(number), *names))


def replace_call(action: ActionContext) -> None:
    assert action.call, "the scenario's rules tie these actions to a call"
    action.call.instead = action.fault.effect.replaces_call


def corrupt(action: ActionContext) -> None:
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
    # Recorded here, since a program may have put an abort of its own in the place of torch's.
    action.recorder.aborting(via, found.group, action.call if scope == "work" else None, action.fault.index)
    try:
        found.abort()
    except Exception as error:  # faultlab's own error, which the program must not see
        action.recorder.emit(events.Blind, reason=f"the abort could not be carried out: {error}")


def forced_exit(action: ActionContext) -> None:
    options = action.fault.options
    if options["cleanup"] and library.current.is_loaded:
        endings.tear_down_and_exit(action.recorder, "injected", options["code"], options["grace"])
    endings.leave(action.recorder, "injected")
    os._exit(options["code"])
