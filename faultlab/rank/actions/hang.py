"""`do: hang`"""

import ctypes

from faultlab.rank.actions.context import ActionContext


def act(action: ActionContext) -> None:
    """Takes one mutex twice. No signal interrupts that, so no Python handler runs here, as in a real hang."""
    libc = ctypes.PyDLL(None) if action.fault.options["gil"] else ctypes.CDLL(None)
    mutex = ctypes.create_string_buffer(64)
    while True:
        libc.pthread_mutex_lock(mutex)
