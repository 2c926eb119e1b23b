"""Makes a Python process see the simulated node that it runs on, with no namespace.

The process gets its host's name, and the names of all hosts resolve to loopback. torch's elastic agent, which
torchrun and `accelerate launch` both call, is set up to start only this node's share of the ranks, and to
meet the agents of the other nodes.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.protocol.nodes import Node, host_name, host_of, node_in, share
from faultlab.rank.startup import imports
from faultlab.system.sockets import LOOPBACK
from faultlab.warm import preloading

_LAUNCHER = "torch.distributed.launcher.api"
_RUN_ID = "faultlab"  # With `--standalone`, each agent has drawn another.


def enter() -> None:
    """Call this before the program's first line. It does nothing unless the process is on a node."""
    if node := node_in():
        _enter(node.host)


@functools.cache
def _enter(host: int | None) -> None:
    imports.after(_LAUNCHER, _tap_launcher)
    if host is None:
        return
    name, machine = host_name(host), os.uname()
    _replace(socket, "gethostname", lambda _: name)
    _replace(os, "uname", lambda _: os.uname_result((machine[0], name, *machine[2:])))
    _replace(socket, "getfqdn", _qualified)
    for function in ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr"):
        _replace(socket, function, _resolving)
    for method in ("bind", "connect", "connect_ex"):
        _replace(socket.socket, method, _on_loopback)
    # A warm parent has cached its own answers.
    for module, cache in (("tempfile", "tempdir"), ("platform", "_uname_cache")):
        if loaded := preloading.module(module):
            setattr(loaded, cache, None)


def _replace(owner: object, name: str, around: Callable[..., Any]) -> None:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        hook = functools.partial(around, on_behalf(original))
        return functools.wraps(original)(tap.guarded(hook, original))

    tap.replace(owner, name, wrap, aliases_in="")


def _address(host: object) -> object:
    return host if host_of(host) is None else LOOPBACK


def _qualified(original: Callable[[str], str], name: str = "") -> str:
    host = host_of(name or socket.gethostname())
    return original(name) if host is None else host_name(host)


def _resolving(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tap.with_argument(args, kwargs, 0, "host", _address(tap.argument(args, kwargs, 0, "host")))
    return original(*args, **kwargs)


def _on_loopback(original: Callable[..., Any], sock: socket.socket, address: Any, /) -> Any:
    return original(sock, (_address(address[0]), *address[1:]) if isinstance(address, tuple) else address)


@tap.installer
def _tap_launcher() -> None:
    def launch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if node := node_in():
            place_agent(tap.argument(args, kwargs, 0, "config"), node)
        return original(*args, **kwargs)

    _replace(sys.modules[_LAUNCHER], "launch_agent", launch)


def place_agent(config: Any, node: Node) -> None:
    """Change an agent's `LaunchConfig` for this node. One that is set up for several nodes stays so."""
    if config.max_nodes > 1 or node.spread_over == 1:
        if node.ranks:
            nodes = config.max_nodes
            config.nproc_per_node = max(1, len(share(node.ranks, nodes, node.number % nodes)))
        return
    ranks = node.ranks or config.nproc_per_node
    config.nproc_per_node = max(1, len(share(ranks, node.spread_over, node.number)))
    config.min_nodes = config.max_nodes = node.spread_over
    config.run_id, config.rdzv_endpoint = _RUN_ID, f"{LOOPBACK}:{node.port}"
    # Only the dynamic rendezvous lets the agents of several nodes restart their workers together.
    config.rdzv_backend = "c10d" if config.max_restarts else "static"
    config.rdzv_configs |= {"is_host": node.number == 0} if config.max_restarts else {"rank": node.number}
