"""Every YAML key with the types that Python callers may give it, for type checkers and editors."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from faultlab.scenario import vocabulary as words

if TYPE_CHECKING:
    from faultlab.scenario.expect import Expect, KnownBug, RankExpect, Resumes, StoreOps, ValueExpect
    from faultlab.scenario.fault import Fault
    from faultlab.scenario.model import Launch
    from faultlab.scenario.sandbox import Sandbox

Keys = Mapping[str, Any]
Duration = float | str | timedelta
Regex = str | re.Pattern[str]
Names = str | Sequence[str]
Word = str | float | PathLike[str]
Command = Word | Sequence[Word]
Error = str | type[BaseException]


class _Action(TypedDict):
    do: str


class FaultKeys(_Action, total=False):
    rank: int | Sequence[int] | Literal["all"] | None
    launcher: int | None
    at: str | None
    key: str | None
    nth: int
    when: words.When
    times: int | Literal["always"]
    later: Duration
    id: str | None
    follows: str | None
    group: Sequence[int] | None
    attempt: int | None
    target: str
    code: int
    grace: Duration
    cleanup: bool
    signal: str | int
    error: Error
    message: str | None
    errno: str
    gil: bool
    value: Literal["nan", "inf", "bitflip"]
    via: Literal["torch", "faultlab"] | None
    scope: Literal["group", "work"]
    peers: int | Literal["store"] | Sequence[int | Literal["store"]] | None
    direction: Literal["both", "in", "out"]
    by: Duration | None
    jitter: Duration
    rate: float | str | None
    duration: Duration | None
    bytes: int | str | None


class RankExpectKeys(TypedDict, total=False):
    exit: int | str | Sequence[int | str] | None
    raises: Error | Sequence[Error]
    match: Regex | None
    output: Regex | None
    files: Names
    dump: str | PathLike[str] | None
    within: Duration | None


class ExpectKeys(TypedDict, total=False):
    ranks: Mapping[Any, RankExpect | Keys]
    command_exit: int | str | Sequence[int | str] | None
    unblocked_within: Duration | None
    abort_within: Duration
    cleanup: words.Cleanup
    leak_grace: Duration
    store_removed: bool
    values: Mapping[str, ValueExpect | Keys]
    agree: Names
    same_as_baseline: Names
    store_ops: StoreOps | Keys | None
    resumes: bool | Resumes | Keys | None
    complete_on_success: bool
    replicas_agree: bool
    finite: bool
    ignore: Names


class _Fails(TypedDict):
    fails: Names


class KnownBugKeys(_Fails, total=False):
    match: Regex | None
    link: str | None
    strict: bool


class ScenarioKeys(TypedDict, total=False):
    version: int
    name: str
    description: str
    tags: Names
    run: Command | None
    command: str | Sequence[Command]
    services: Mapping[str, Command]
    ranks: int
    backend: words.Backend
    store: words.Store
    comm_timeout: Duration | None
    time_limit: Duration
    env: Mapping[str, Word]
    cwd: str | PathLike[str] | None
    start_method: words.StartMethod
    preload: Names
    values: Mapping[str, Regex]
    faults: Sequence[Fault | Keys]
    expect: Expect | Keys
    known_bug: KnownBug | Keys | None
    then: Sequence[Launch | Keys]
    copy_cwd: bool
    copy_exclude: str | Sequence[str]
    sandbox: bool | Sandbox | Keys | None
    clock: words.Clock
    gpus: words.Gpus | None
    repeat: int
    seed: int | None
    matrix: Mapping[str, Sequence[Any]]
