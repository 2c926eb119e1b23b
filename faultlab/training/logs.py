"""Which files, and which entries of a checkpoint, only describe a launch. They are no part of its state."""

from __future__ import annotations

import os
import re

from faultlab.training.files import File

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FILES = frozenset({
    "log", "logs", "metrics", "results", "stats", "summary", "report", "trace", "history", "tfevents",
    "wandb", "heartbeat", "pid", "lock", "cache", "loss", "losses", "curve", "curves", "timings", "profile",
})  # fmt: skip
_SERIES = frozenset({"history", "losses", "curve", "times", "timings"})
# Two fault-free runs may well agree on these, as when they are rounded or count restarts.
_NUMBERS = _SERIES | {
    "log", "logs", "time", "timestamp", "runtime", "walltime", "uptime", "wall", "elapsed", "duration",
    "date", "hours", "minutes", "second", "seconds", "sec", "secs", "ms", "eta", "speed", "throughput",
    "memory", "mem", "pid", "port", "created", "saved", "resume", "resumed", "resumes", "restart",
    "restarts", "attempt", "attempts", "launches", "start", "args",
}  # fmt: skip


def words_of(name: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(name)}


def is_named_as_log(path: str) -> bool:
    return not _FILES.isdisjoint(words_of(os.path.basename(path)))


def is_log(file: File) -> bool:
    """One that torch or NumPy wrote is not, whatever its name, since the job may well load it."""
    is_text = file.content and file.content.format == "other"
    if file.mode in ("append", "link") or file.write.detail.get("compiler") or is_text:
        return True
    if os.path.isabs(file.path) and "cache" in words_of(file.path):
        return True
    return not file.is_serialized and is_named_as_log(file.path)


def is_log_number(file: File, name: str) -> bool:
    return not _NUMBERS.isdisjoint(words_of(name)) or "args" in words_of(file.name)


def is_log_tensor(name: str) -> bool:
    return not _SERIES.isdisjoint(words_of(name.rpartition(".")[2]))
