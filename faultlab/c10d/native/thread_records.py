"""Finds the C++ object that one of torch's threads works for.

A thread's stack points at the record that std::thread was started with: a class, then the arguments.
"""

from faultlab.c10d import native
from faultlab.c10d.native import WORD

_START_RECORD = "NSt6thread11_State_implINS_8_InvokerISt5tupleIJM{}EEEEEE"
GLOO_WORKER = _START_RECORD.format("N4c10d16ProcessGroupGlooEFviEPS4_m")
GLOO_LOOP = _START_RECORD.format("N4gloo9transport3tcp4LoopEFvvEPS6_")
STORE_SERVER = _START_RECORD.format("N4c10d6detail16BackgroundThreadEFvvEPS5_")
_STACK_WORDS = 4096


def start_record(call: native.Syscall, record_class: str) -> int:
    """The record of the thread that sleeps in `call`, or 0 if it has none of that class."""
    vtable = native.vtable(record_class)
    end = next((span.stop for span, _ in native.writable_memory() if call.stack in span), call.stack)
    stack = native.words(call.stack, min(_STACK_WORDS, (end - call.stack) // WORD))
    # The outermost such pointer is the thread's own; inner ones may be stale.
    pointers = dict.fromkeys(value for value in reversed(stack) if value > 0xFFFF and not value % (2 * WORD))
    return next((pointer for pointer in pointers if native.word(pointer) == vtable), 0)
