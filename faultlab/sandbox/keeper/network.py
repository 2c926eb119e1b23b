"""Decides on each system call that would reach a socket.

A run may reach the sockets that its own processes have bound, and what the user has allowed. Loopback is no
exception: a database, a tracker or a tunnel of the user's may listen there.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import ipaddress
import os
import socket
import struct
from collections.abc import Callable, Iterable

from faultlab.sandbox.confinement import ANY_HOST, Rules, split_address
from faultlab.sandbox.keeper.files import FileGuard
from faultlab.sandbox.keeper.seccomp import Denied, Syscall
from faultlab.sandbox.links import target_of
from faultlab.system import linux, sockets
from faultlab.system.sockets import Address, unmapped

CALLS = ("bind", "connect", "sendto", "sendmsg", "sendmmsg")

# These local services only answer questions about users, hosts and GPUs. The C library and CUDA call them.
_SYSTEM_SOCKETS = (
    *("/run/nscd/", "/run/nslcd/", "/var/lib/sss/pipes/", "/run/samba/winbindd/", "/run/avahi-daemon/"),
    *("/run/systemd/userdb/", "/run/systemd/resolve/", "/run/systemd/machine/", "/run/nvidia"),
)
_DNS_PORT, _DNS_HEADER_BYTES, _LONGEST_DNS_NAME = 53, 12, 255
_LONGEST_ADDRESS = 128
_MESSAGE = struct.Struct("PIP")  # the start of a msghdr: its address, the address's length, and its buffers
_MMSGHDR_BYTES, _MOST_MESSAGES = 64, 1024

# These come from linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_LOOK_UP = struct.Struct("=IHH8xBB2xi2s2x16s16x4xq")
_INODE_AT = 84


class NetworkGuard:
    """Guards the network for one run.

    `refuse` is called with each call that is refused, and its address. `processes` lists the run's pids.
    """

    def __init__(
        self,
        rules: Rules,
        files: FileGuard,
        refuse: Callable[[Syscall, str], object],
        processes: Callable[[], Iterable[int]],
    ) -> None:
        self._rules, self._files, self._refuse, self._processes = rules, files, refuse, processes
        self._is_open = rules.method is None or ANY_HOST in rules.network
        self._allowed = [split_address(address) for address in rules.network]
        self._addresses: dict[str, set[Address]] = {}  # the known addresses of each allowed host
        self._sockets: set[int] = set()  # the inodes of the run's own sockets
        self._unix_names: set[str] = set()  # the Unix sockets that the run has bound
        self._to_resolver: set[int] = set()  # the inodes of sockets that are connected to a name server
        self._looked_up: dict[int, str] = {}  # the allowed host that each thread has just asked for

    def check(self, call: Syscall) -> None:
        """Return if the call may go on, and raise `Denied` if it may not."""
        arguments = call.arguments
        if call.name == "bind":
            self._note_bind(call, _read_address(call, arguments[1], call.integer(2)))
        elif self._is_open:
            return
        elif call.name == "connect":
            self._check_address(call, _read_address(call, arguments[1], call.integer(2)))
        elif call.name == "sendto":
            self._check_address(call, _read_address(call, arguments[4], call.integer(5)))
        else:
            for index in range(min(call.integer(2), _MOST_MESSAGES) if call.name == "sendmmsg" else 1):
                header = call.memory(arguments[1] + index * _MMSGHDR_BYTES, _MESSAGE.size)
                address, size, buffers = _MESSAGE.unpack(header)
                self._check_address(call, _read_address(call, address, size))
                if self._to_resolver and _inode(call) in self._to_resolver:
                    self._check_look_up(call, _queried_name(call, buffers))

    def _note_bind(self, call: Syscall, address: bytes) -> None:
        if _family(address) != socket.AF_UNIX:
            self._sockets.add(_inode(call))
        elif (name := _unix_name(call, address)).startswith("@"):
            self._unix_names.add(name)
        else:
            try:
                self._unix_names.add(self._files.check_change(call, name, "create"))
            except Denied as denial:
                raise Denied(errno.EADDRINUSE if denial.code == errno.EEXIST else denial.code) from None

    def _check_address(self, call: Syscall, address: bytes) -> None:
        family = _family(address)
        if family == socket.AF_UNIX:
            self._check_unix(call, _unix_name(call, address))
        elif family in (socket.AF_INET, socket.AF_INET6):
            host = ipaddress.ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
            self._check_inet(call, unmapped(host), int.from_bytes(address[2:4], "big"))

    def _check_unix(self, call: Syscall, name: str) -> None:
        if name.startswith("@"):
            row_end = os.fsencode(f" {name}\n")
            is_harmless = name in self._unix_names or row_end not in linux.read("/proc/net/unix")
        else:
            name = self._files.resolve(call, name)
            is_own = self._files.is_own(name) or name in self._unix_names
            is_allowed = name in self._rules.writable or name.startswith(_SYSTEM_SOCKETS)
            is_harmless = is_own or is_allowed or not os.path.exists(name)
        if not is_harmless:
            self._refuse(call, name)
            raise Denied(errno.EACCES)

    def _check_inet(self, call: Syscall, host: Address, port: int) -> None:
        protocol = os.getxattr(call.descriptor(call.integer(0)), "system.sockprotoname")
        is_tcp = b"TCP" in protocol
        if _is_local(host):
            receivers = _listeners(host, port) if is_tcp else set(sockets.receivers("udp", host, port))
            if receivers and self._are_own(receivers):
                return
            if not receivers and not self._is_allowed(call, host, port):
                if is_tcp and _shares_our_network(call):
                    raise Denied(errno.ECONNREFUSED)  # The port might be forwarded, as Docker does.
                return
        if port == _DNS_PORT and host in _resolvers():
            self._to_resolver.add(_inode(call))
        elif self._is_allowed(call, host, port):
            if is_tcp and (name := self._looked_up.pop(call.thread, None)):
                self._addresses.setdefault(name, set()).add(host)
        else:
            self._refuse(call, f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}")
            raise Denied(errno.ENETUNREACH)

    def _check_look_up(self, call: Syscall, name: str) -> None:
        """Refuse the DNS query for a host that is not allowed, so that the report can give its name."""
        # The resolver also tries a name with each of its search domains.
        if host := next((host for host, _ in self._allowed if f"{name}.".startswith(f"{host}.")), None):
            self._looked_up[call.thread] = host
        elif name.partition(".")[0] not in ("localhost", socket.gethostname().lower().partition(".")[0]):
            self._looked_up.pop(call.thread, None)
            self._refuse(call, name)
            raise Denied(errno.ENETUNREACH)

    def _are_own(self, inodes: set[int]) -> bool:
        if not inodes <= self._sockets:  # The socket may be the relay's, or may listen without a `bind`.
            for pid in self._processes():
                with contextlib.suppress(OSError):
                    targets = (target_of(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd"))
                    names = (target for target in targets if target and target.startswith("socket:["))
                    self._sockets.update(int(name[len("socket:[") : -1]) for name in names)
        return inodes <= self._sockets

    def _is_allowed(self, call: Syscall, host: Address, port: int) -> bool:
        for name, allowed_port in self._allowed:
            if allowed_port not in (None, port):
                continue
            # An object store gives other addresses at each look-up, so the keeper's own might not match.
            # The first connection that follows a thread's look-up is taken to be to that host.
            if self._looked_up.get(call.thread) == name and not _is_local(host):
                return True
            known = self._addresses.setdefault(name, set())
            if host not in known:
                known |= _addresses_of(name)
            if host in known or (name == "localhost" and (host.is_loopback or host.is_unspecified)):
                return True
        return False


def _read_address(call: Syscall, pointer: int, size: int) -> bytes:
    return call.memory(pointer, min(size, _LONGEST_ADDRESS)) if pointer and size > 0 else b""


def _family(address: bytes) -> int:
    return int(struct.unpack_from("H", address)[0]) if len(address) > 2 else socket.AF_UNSPEC


def _family_of(host: Address) -> int:
    return socket.AF_INET if host.version == 4 else socket.AF_INET6


def _inode(call: Syscall) -> int:
    return os.stat(call.descriptor(call.integer(0))).st_ino


def _unix_name(call: Syscall, address: bytes) -> str:
    """Return an absolute path, or an abstract name as /proc/net/unix spells it."""
    if address[2] == 0:
        return os.fsdecode(address[2:].replace(b"\0", b"@"))
    return os.path.join(call.descriptor(linux.AT_FDCWD), os.fsdecode(address[2:].partition(b"\0")[0]))


def _queried_name(call: Syscall, buffers: int) -> str:
    (start,) = struct.unpack("P", call.memory(buffers, 8))
    rest, labels = call.memory(start + _DNS_HEADER_BYTES, _LONGEST_DNS_NAME), []
    while rest and (size := rest[0]):
        labels.append(rest[1 : 1 + size])
        rest = rest[1 + size :]
    return os.fsdecode(b".".join(labels)).lower()


def _shares_our_network(call: Syscall) -> bool:
    return os.readlink(f"/proc/{call.thread}/ns/net") == os.readlink("/proc/self/ns/net")


@functools.cache
def _is_local(host: Address) -> bool:
    """Return whether an address belongs to this machine."""
    if host.is_loopback or host.is_unspecified:
        return True
    if host.is_multicast or host.packed[-1] == 0xFF:  # A broadcast address could be bound too.
        return False
    try:
        with socket.socket(_family_of(host), socket.SOCK_DGRAM) as trial:
            trial.bind((str(host), 0))
    except OSError:
        return False
    return True


@functools.cache
def _resolvers() -> set[Address]:
    lines = (line.split() for line in os.fsdecode(linux.read("/etc/resolv.conf")).splitlines())
    names = [words[1] for words in lines if len(words) > 1 and words[0] == "nameserver"]
    return {address for name in names for address in _addresses_of(name)}


def _addresses_of(host: str) -> set[Address]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return set()
    return {unmapped(ipaddress.ip_address(str(entry[4][0]).partition("%")[0])) for entry in found}


@functools.cache
def _diagnostics() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)


def _listeners(host: Address, port: int) -> set[int]:
    """Return the inode of the TCP socket that would accept a connection to this local address, if any."""
    # The kernel finds one socket in microseconds, whereas its table takes milliseconds to read.
    with contextlib.suppress(OSError):
        fields = _family_of(host), socket.IPPROTO_TCP, -1, port.to_bytes(2, "big"), host.packed, -1
        _diagnostics().send(_LOOK_UP.pack(_LOOK_UP.size, _SOCK_DIAG_BY_FAMILY, _REQUEST, *fields))
        answer = _diagnostics().recv(1 << 12)
        if struct.unpack_from("=H", answer, 4)[0] == _SOCK_DIAG_BY_FAMILY and not host.is_unspecified:
            return {struct.unpack_from("=I", answer, _INODE_AT)[0]}
    return set(sockets.receivers("tcp", host, port))
