"""Careful access to torch's C++ objects, through exported functions and reads that cannot crash.

Memory is read through /proc, where a bad address is an error and not a segfault. A function is called only on
an object whose run-time type information names the function's class. If anything differs from what faultlab
knows, `UnknownBuild` is raised and the caller falls back to pure Python.
"""

import ctypes
import functools
import mmap
import os
import platform
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from faultlab.c10d import facts
from faultlab.system import linux

WORD = 8
SYS_FUTEX = {"x86_64": 202, "aarch64": 98}.get(platform.machine())
STRING = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"  # This is std::string, mangled.
_STRING_TEXT = 16  # The offset at which a short std::string keeps its text.
_PYBIND_VALUE = 16  # The offset at which a pybind11 instance keeps its C++ pointer.
_LIBRARY = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
_SYMBOLS: list[str] = []  # Every Function adds its symbol, for `require` to check.

_START_RECORD = "NSt6thread11_State_implINS_8_InvokerISt5tupleIJM{}EEEEEE"
_THREAD_FUNCTIONS = {
    facts.GLOO_WORKER_THREAD: "N4c10d16ProcessGroupGlooEFviEPS4_m",
    facts.GLOO_LOOP_THREAD: "N4gloo9transport3tcp4LoopEFvvEPS6_",
    facts.STORE_THREAD_PREFIX: "N4c10d6detail16BackgroundThreadEFvvEPS5_",
}
_STACK_WORDS = 4096  # A sleeping thread of torch's uses less of its stack than this.


class UnknownBuild(Exception):
    """This build of torch, or this machine, lacks something that native access needs."""


class Function:
    """A C++ function that libtorch_cpu or its libstdc++ exports. Arguments and result are machine words.

    If the function returns an object, its first argument is the address at which to build that object. The
    call holds the GIL, so pass `blocks=True` if it may wait for a thread that needs the GIL.
    """

    def __init__(self, symbol: str, *, blocks: bool = False) -> None:
        _SYMBOLS.append(symbol)
        self._symbol = symbol
        self._blocks = blocks

    @functools.cached_property
    def _function(self) -> Callable[..., int]:
        return function_at(address_of(self._symbol), blocks=self._blocks)

    def __call__(self, *arguments: "int | bytes | ctypes.Array[ctypes.c_size_t]") -> int:
        return self._function(*(ctypes.c_ssize_t(a) if isinstance(a, int) else a for a in arguments))


def function_at(address: int, *, blocks: bool) -> Callable[..., int]:
    return (ctypes.CFUNCTYPE if blocks else ctypes.PYFUNCTYPE)(ctypes.c_size_t)(address)


@functools.cache
def address_of(symbol: str) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(_LIBRARY, mode=os.RTLD_NOLOAD), symbol))
    except (OSError, ValueError) as error:
        raise UnknownBuild(f"torch does not export {symbol}") from error


def require() -> None:
    """Raise UnknownBuild unless every declared function exists and /proc shows what is needed."""
    if platform.machine() != "x86_64":
        raise UnknownBuild(f"the machine is {platform.machine()}, not x86_64")
    for symbol in _SYMBOLS:
        address_of(symbol)
    for name in ("/proc/self/mem", "/proc/thread-self/syscall"):
        try:
            os.close(os.open(name, os.O_RDONLY))
        except OSError as error:
            raise UnknownBuild(f"{name} cannot be read: {error.strerror}") from error


def why_unknown() -> str | None:
    """Return the reason why native access is impossible here, or None if it is possible."""
    try:
        require()
    except UnknownBuild as reason:
        return str(reason)
    return None


def expect(condition: bool, what: str) -> None:
    if not condition:
        raise UnknownBuild(f"{what} is laid out in an unknown way")


def read(address: int, size: int) -> bytes:
    """Read up to `size` bytes. The result is short or empty where nothing is mapped."""
    fd = os.open("/proc/self/mem", os.O_RDONLY)
    try:
        return os.pread(fd, size, address)
    except (OSError, OverflowError):
        return b""
    finally:
        os.close(fd)


def words(address: int, count: int) -> tuple[int, ...]:
    """Read `count` machine words. A word that cannot be read is given as zero."""
    return struct.unpack(f"{count}Q", read(address, count * WORD).ljust(count * WORD, b"\0"))


def word(address: int) -> int:
    return words(address, 1)[0]


def int32(address: int) -> int:
    return int.from_bytes(read(address, 4), "little", signed=True)


def vtable(mangled_class: str) -> int:
    """Return the first word of every object of exactly this class."""
    return address_of(f"_ZTV{mangled_class}") + 2 * WORD


def class_of(address: int) -> str:
    """Return the mangled class name of the polymorphic object at `address`, or nonsense if there is none."""
    type_info = word(word(address) - WORD)
    return read(word(type_info + WORD), 256).partition(b"\0")[0].decode("ascii", "replace")


def pointer_of(instance: object) -> int:
    """Return the presumed address of a pybind11 instance's C++ object. Check its class before you use it."""
    return word(id(instance) + _PYBIND_VALUE)


def slot() -> "ctypes.Array[ctypes.c_size_t]":
    """Return zeroed memory for a small C++ object."""
    return (ctypes.c_size_t * 8)()


_assign = Function(f"_Z{STRING[:-1]}6assignEPKc")
atomic_add = Function("_ZN9__gnu_cxx12__atomic_addEPVii")


def string(text: bytes) -> "ctypes.Array[ctypes.c_size_t]":
    """Make a std::string. Its text is never freed."""
    made = slot()
    made[0] = ctypes.addressof(made) + _STRING_TEXT
    _assign(made, text)
    return made


def read_string(address: int) -> bytes:
    text, size = words(address, 2)
    return read(text, min(size, 4096))


def is_short_string(address: int, text: bytes) -> bool:
    """Return whether a live std::string holds `text`. A short one points into itself, unlike a stale copy."""
    return word(address) == address + _STRING_TEXT and read_string(address) == text


def pin(address: int) -> None:
    """Keep an object that c10::intrusive_ptr counts from ever being destructed by its owners."""
    atomic_add(address + WORD, 1 << 16)


def is_owned(address: int) -> bool:
    """Return False while an object that c10::intrusive_ptr counts is being constructed or destructed."""
    return int32(address + WORD) > 0


_protect = Function("mprotect")


def write_constant(address: int, value: int) -> None:
    """Change one aligned word of a library's constant data. Other threads see the old value or the new."""
    page = address - address % mmap.PAGESIZE
    protection = _protection_of(page)
    if ctypes.c_int(_protect(page, mmap.PAGESIZE, protection | mmap.PROT_WRITE)).value:
        raise UnknownBuild("torch's constant data cannot be made writable")
    ctypes.c_size_t.from_address(address).value = value
    _protect(page, mmap.PAGESIZE, protection)


@functools.cache
def _protection_of(page: int) -> int:
    mappings = re.findall(r"^(\w+)-(\w+) (...)", _maps(), re.MULTILINE)
    flags = next(flags for start, end, flags in mappings if int(start, 16) <= page < int(end, 16))
    bits = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
    return sum(bits.get(flag, 0) for flag in flags)


def writable_memory() -> list[tuple[range, str]]:
    """Return the private, writable mappings that no file backs, with their names."""
    found = re.findall(r"^(\w+)-(\w+) rw-p \w+ \S+ 0 *(.*)$", _maps(), re.MULTILINE)
    return [(range(int(start, 16), int(end, 16)), name) for start, end, name in found]


def _maps() -> str:
    return Path("/proc/self/maps").read_text(errors="replace")


# Threads


class Syscall(NamedTuple):
    number: int
    arguments: tuple[int, ...]
    stack: int


def syscall_of(tid: int) -> Syscall | None:
    """Return the system call in which a thread of this process sleeps, or None if it does not sleep."""
    try:
        with open(f"/proc/self/task/{tid}/syscall", "rb", buffering=0) as file:
            fields = [int(field, 0) for field in file.read(256).split()]
    except (OSError, ValueError):  # The thread has ended, or the file says "running".
        return None
    return Syscall(fields[0], tuple(fields[1:7]), fields[7]) if len(fields) == 9 else None


def threads_waiting_indefinitely() -> list[int]:
    """Return the threads that wait with no timeout for a lock, a condition or the end of another thread."""
    calls = {tid: syscall_of(tid) for tid in linux.threads(os.getpid())}
    return [tid for tid, call in calls.items() if call and call.number == SYS_FUTEX and not call.arguments[3]]


def is_asleep(tid: int) -> bool:
    """Return whether a thread sleeps or has ended."""
    try:
        with open(f"/proc/self/task/{tid}/stat", "rb", buffering=0) as file:
            return file.read(512).rpartition(b") ")[2][:1] not in (b"R", b"D")
    except OSError:
        return True


def start_record(call: Syscall, thread_name: str) -> int:
    """Return the address of the std::thread record of the thread that sleeps in `call`, or 0.

    The record holds the arguments that the thread was started with, and so leads to the C++ object that the
    thread works for. The result is 0 if the thread is not of the kind that `thread_name` stands for.
    """
    expected = vtable(_START_RECORD.format(_THREAD_FUNCTIONS[thread_name]))
    end = next((span.stop for span, _ in writable_memory() if call.stack in span), call.stack)
    stack = words(call.stack, min(_STACK_WORDS, (end - call.stack) // WORD))
    # The outermost such pointer is the thread's own. Inner ones may be stale.
    pointers = dict.fromkeys(value for value in reversed(stack) if value > 0xFFFF and not value % (2 * WORD))
    return next((pointer for pointer in pointers if word(pointer) == expected), 0)
