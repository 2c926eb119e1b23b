"""The key `sandbox`, which lists what a run may write and connect to besides its own files and sockets."""

import ipaddress
import os
import re
from typing import Annotated, Literal

from pydantic import PlainValidator, ValidationInfo

from faultlab.scenario import fields
from faultlab.scenario.base import Model
from faultlab.scenario.problems import shown

_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\]]*)\]|(?P<host>\w[\w.-]*))(?::(?P<port>[0-9]{1,9}))?", re.ASCII)
_FORMS = "write HOST, HOST:PORT, [IPV6], [IPV6]:PORT or all"


def absolute_path(value: object, here: str = "") -> str:
    """Check an entry of `write`, and resolve it from the folder `here` or from the current one."""
    path = fields.text(value)
    if not path.strip():
        raise ValueError("the path is empty; name a file or a folder")
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise ValueError(f"{shown(path)} names an unknown user's home; write the full path, or start with ./")
    return os.path.abspath(os.path.join(here, expanded))


def address(value: object) -> str:
    """Check an entry of `network`, and return it as it was written. No name is looked up."""
    text = fields.text(value).strip()
    if text.lower() == "all":
        return "all"
    if "://" in text:
        raise ValueError(f"{shown(text)} is a URL; name only its host and port, as in example.org:443")
    if not (parts := _ADDRESS.fullmatch(text)):
        raise ValueError(f"{shown(text)} is not an address; {_FORMS}")
    if parts["port"] and not 0 < int(parts["port"]) < 65536:
        raise ValueError(f"{shown(text)} has no valid port; use 1 to 65535, or leave it out for every port")
    host = parts["host"] or ""
    if host.lower() in ("all", "true", "false", "none"):
        raise ValueError(f"{shown(text)} names no host; {_FORMS}, or leave it out to allow none")
    if host.isdigit():
        raise ValueError(f"{shown(text)} names no host; for a port of this machine, write localhost:{host}")
    try:
        if not host:
            ipaddress.IPv6Address(parts["v6"])
        elif re.fullmatch(r"[0-9.]+", host):
            ipaddress.IPv4Address(host)
        else:
            host.encode("idna")
    except ValueError:
        raise ValueError(f"{shown(text)} is not a valid host name or IP address; {_FORMS}") from None
    return text


_Path = Annotated[str, PlainValidator(lambda value: absolute_path(value), json_schema_input_type=str)]
_Address = Annotated[str, PlainValidator(address, json_schema_input_type=str)]


class Sandbox(Model):
    """The paths that a run may write, and the addresses that it may connect to, besides its own."""

    write: Annotated[tuple[_Path, ...], fields.Listed, fields.one_or_list({"type": "string"})] = ()
    network: Annotated[tuple[_Address, ...], fields.Listed, fields.one_or_list({"type": "string"})] = ()


def _read_setting(value: object, info: ValidationInfo) -> Sandbox | Literal[False]:
    if isinstance(value, dict | Sandbox):
        return Sandbox.model_validate(value, context=info.context)
    is_on = fields.is_on(value, "true, false or {write: [PATH], network: [HOST:PORT]}")
    return Sandbox() if is_on else False


# `false` differs from a key that is left out, because a search turns the sandbox on unless it is `false`.
SandboxSetting = Annotated[
    Sandbox | Literal[False] | None, PlainValidator(_read_setting, json_schema_input_type=bool | Sandbox)
]
