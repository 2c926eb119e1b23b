"""Recognises the errors and logs of torch and gloo. It imports no torch, so checks and reports can use it."""

from __future__ import annotations

import re

ABORT_MARK = "aborted by faultlab.recovery"
NOT_SIMULATED = "cannot be simulated"
CHECKPOINT_ERROR = "CheckpointException"  # Every rank raises this if a save or a load fails on one rank.
WORKER_FAILED_ERROR = "ChildFailedError"  # torchrun raises this to report a worker's failure.
# NCCL's watchdog prints this for a failed operation. It also aborts on a CUDA error, which is a crash.
WATCHDOG_LOG = (
    "Watchdog caught collective operation timeout|watchdog thread terminated with exception: NCCL"
    r"|Aborting process on rank \d+ due to (?:timeout|error - nccl)"  # This is nccl2's.
)
MONITOR_LOG = "Terminating the process after attempting to dump debug info"  # NCCL's heartbeat monitor

# gloo checks most arguments when an operation is issued, and these only when it runs.
_REFUSAL_WHILE_RUNNING = re.compile(
    r"^(Cannot use ReduceOp(?!.* with NCCL)|Invalid scalar type|Split sizes |Number of tensor splits )"
)
_REFUSAL = re.compile(
    rf"{_REFUSAL_WHILE_RUNNING.pattern}|^ProcessGroupGloo::|(to|must) be contiguous$"
    r"|ProcessGroupGloo\.cpp:\d+\] Check failed|server socket has failed to listen"
    r"|^No backend type associated|^Cannot use ReduceOp|Duplicate GPU detected|but backend constrained to"
    r"|^Expected tensor on "
)
_TRANSPORT_ERROR = re.compile(
    r"/gloo/|Connection (closed|reset) by peer|Timed out waiting \d+ms|timeout caused pair closure"
    rf"|{re.escape(ABORT_MARK)}"
)
# Which of these a rank sees for one and the same fault is a matter of timing.
_LOST = re.compile(
    r"connection (?:was likely )?(?:closed|reset)|broken pipe|(?:read|write) error|pair closure|socket closed"
    r"|failed to recv",
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(r"timed out|(?<!application )timeout", re.IGNORECASE)
_SHORT_NAMES = (
    (re.compile(r"Connection (closed|reset) by peer|Broken pipe"), "connection closed"),
    (re.compile(r"Timed out waiting \d+ms|wait timeout after \d+ms"), "timed out"),
    (re.compile(r"Application timeout caused pair closure"), "closed by an earlier timeout"),
    (re.compile(r"Connect timeout"), "timed out connecting"),
    (re.compile(r"Connection refused"), "connection refused"),
    (re.compile(r"Failed to recv, got 0 bytes"), "store connection closed"),
)


def is_refusal(message: str) -> bool:
    """Return whether torch rejected a call's arguments, which no failure of a peer can explain."""
    return bool(_REFUSAL.search(message))


def is_refusal_at_issue(message: str) -> bool:
    """Return whether gloo rejected an operation before it gave the operation a sequence number."""
    return is_refusal(message) and not _REFUSAL_WHILE_RUNNING.search(message)


def is_transport_error(message: str) -> bool:
    return bool(_TRANSPORT_ERROR.search(message))


def is_timeout(message: str) -> bool:
    return bool(_TIMED_OUT.search(message))


def is_connect_timeout(message: str) -> bool:
    return "connect timeout" in message.lower()


def waited_s(text: str) -> float | None:
    """Return the timeout that an error of gloo or the store says has run out."""
    found = re.search(r"(?:Timed out waiting|wait timeout after|Operation timed out after) (\d+) ?ms", text)
    return int(found[1]) / 1000 if found else None


def is_lost_connection(message: str) -> bool:
    return bool(_LOST.search(message))


def short_name(message: str) -> str | None:
    """Return a few words for a well-known error of gloo or the store."""
    return next((name for pattern, name in _SHORT_NAMES if pattern.search(message)), None)


# The text around an error


_NATIVE_FRAME = re.compile(
    r"frame #\d+: |Exception raised from .* \(most recent call first\):|<omitting \w+ frames>"
)
_CHECKPOINT_SECTION = re.compile(
    r"^Traceback \(most recent call last\): \(RANK \d+\)\n(?:  .*\n)*", re.MULTILINE
)
_RANK_PREFIX = re.compile(r"^\[\w+\d\]: ?")  # torch's excepthook and torchrun's --tee add this.
# A line of a C++ log begins like "[W1225 09:16:36.515 socket.cpp:469]" or "[/gloo/pair.cc:9]".
_NATIVE_LOG = re.compile(r"^\[[^\]]*\.(?:cc|cpp|h):\d+\].*", re.MULTILINE)
# This matches ports, addresses of objects, and the time and pid that begin a line of torch's log.
_INCIDENTAL = re.compile(r"\]:\d+(\$\d+)?|0x[0-9a-f]{6,}|[IWE]\d{3,4} [\d:.]+( \d+)?")
_SOURCE_POSITION = re.compile(r"\[[^\]]*\.(?:cc|cpp|h):\d+\] ")
_GENERAL_ADVICE = re.compile(r"\. This is (?:typically caused by|an internal miniz error).*", re.DOTALL)


def is_native_frame(line: str) -> bool:
    """Return whether `line` is part of the C++ backtrace that torch adds to its warnings and errors."""
    return bool(_NATIVE_FRAME.match(line))


def comparable(text: str) -> str:
    """Remove what differs between ranks. The numbers in a C++ log are descriptors, ranks and retries."""
    return _NATIVE_LOG.sub(lambda line: re.sub(r"\d+", "", line[0]), _INCIDENTAL.sub("", text))


def without_boilerplate(line: str) -> str:
    """Remove the position in gloo's source, and the general advice that gloo and torch.load append."""
    return _GENERAL_ADVICE.sub("", _SOURCE_POSITION.sub("", line))


def without_rank_prefix(line: str) -> str:
    return _RANK_PREFIX.sub("", line)


def is_native_log(line: str) -> bool:
    return bool(_NATIVE_LOG.match(line))


def quoted_checkpoint_errors(message: str) -> list[tuple[str, str]]:
    """Return the type and the message of each rank's error that a CheckpointException quotes."""
    sections = (section.strip().partition(": ") for section in _CHECKPOINT_SECTION.split(message)[1:])
    return [(kind.rpartition(".")[2], text) for kind, _, text in sections]


# Errors that come from running without a real GPU


_NO_GPU = re.compile(
    r"not compiled with CUDA|doesn't have NCCL built in|has no attribute '_cuda_\w+'"
    r"|No CUDA GPUs are available|requires at least one CUDA device"
    r"|Found no NVIDIA driver|CUDA driver version is insufficient|no GPUs found|without ATen_cuda library"
    r"|not linked with support for cuda|Cannot access accelerator device|instantiate dummy base class"
    r"|deserialize object on a CUDA device|needs a non-CPU accelerator|from the 'CUDA' backend"
    r"|No supported gpu backend found|CUDAAccelerator` can not run|type torch\.cuda\.\w+ not available"
    r"|but your machine only has: \[\]|no accelerator support is found|s accelerator support: None"
)
_DEMANDS_GPU = re.compile(
    r"\b(requir|only|must|expect|need)\w* .{0,80}\b(cuda|gpus?|accelerator)\b", re.IGNORECASE
)
_RAISED_BY_TORCH = re.compile(r'File "[^"]*-packages/torch/[^"]*", line .*\n +(raise|assert) ')
_LACKING_IN_GLOO = re.compile(
    r"^Invalid scalar type|Cannot use ReduceOp\.(AVG|PREMUL_SUM)|result type \w+ can't be cast"
    r"|Backend gloo does not (support|implement)|ProcessGroupGloo does not support"
)
_MISSING_KERNEL = re.compile(
    r"Could not run '(?P<operator>[\w:.]+)' with arguments from the '(?:CPU|CUDA)' backend"
    r"|(?P<kernel>\"\w+\") not implemented for '(?:Half|BFloat16|Float8_\w+)'"
    r"|(?P<flex>FlexAttention) does not support backward on CPU"
    r"|(?P<future>Work::getFuture\w*) not implemented"
    r"|could not create a primitive descriptor for (?P<primitive>[\w ]+) primitive"
    rf"|NotImplementedError: (?P<refused>.+?) {NOT_SIMULATED}"
)
_GPU_PACKAGES = (
    "triton|flash_attn\\w*|apex|amp_C|transformer_engine|xformers|bitsandbytes|cupy|pycuda|cuda|pynvml|nvidia"
    "|liger_kernel|\\w+_cuda"
)
_NEEDS_REAL_GPU = {
    "ModuleNotFoundError": rf"No module named '({_GPU_PACKAGES})[.']",
    "ImportError": r"(lib(?:cu|nv|nccl|\w+_cuda)\w*\.so)|name '(\w*(?:nccl|NCCL)\w*)' from 'torch",
    "OSError": r"(lib(?:cu|nv|nccl)[\w-]*\.so)|(CUDA_HOME) environment",
    "FileNotFoundError": r"'(nvidia-smi|nvcc)'",
    "CalledProcessError": r"(nvidia-smi).*status 127",
    "NVMLError_LibraryNotFound": r"(NVML)",
    "AttributeError": r"^(?:module )?'torch\.[\w.]+'.* has no attribute '(\w*(?:nccl|NCCL|_cuda_)\w*)'"
    r"|ProcessGroupGloo' object has no attribute '(get_error|comm_split_count|_group_start|_is_initialized)'",
}


def is_refused_pickle(message: str) -> bool:
    """Return whether `torch.load` has refused a file because it holds more than tensors and plain values."""
    return message.startswith("Weights only load failed")


def is_lack_of_gpu(message: str) -> bool:
    return bool(_NO_GPU.search(message))


def is_demand_for_gpu(message: str, traceback: str) -> bool:
    """Return whether torch's own Python code insisted on a GPU, or a package for GPUs failed."""
    innermost = traceback[traceback.rfind('File "') :]
    if re.match(rf'File "[^"]*-packages/({_GPU_PACKAGES})[/.]', innermost):
        return True
    return bool(_DEMANDS_GPU.search(message) and _RAISED_BY_TORCH.match(innermost))


def is_lacking_in_gloo(message: str) -> bool:
    """Return whether gloo refused an operation that NCCL may well accept."""
    return bool(_LACKING_IN_GLOO.search(message))


def missing_kernels(text: str) -> list[str]:
    """Return the kernels that, according to the errors in `text`, exist only for a GPU."""
    return [found[found.lastindex or 0] for found in _MISSING_KERNEL.finditer(text)]


def needs_real_gpu(kind: str, message: str) -> str | None:
    """Return the kernel, package or tool that an error says is missing, if it comes only with a GPU."""
    if kind in _NEEDS_REAL_GPU and (found := re.search(_NEEDS_REAL_GPU[kind], message)):
        return found[found.lastindex or 0]
    return next(iter(missing_kernels(f"{kind}: {message}")), None)
