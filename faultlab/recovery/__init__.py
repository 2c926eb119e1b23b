"""Error handling that gloo lacks, for any torch.distributed program. It needs no test harness."""

from faultlab.c10d.abort import abort
from faultlab.c10d.abort import prepare_fallback as _prepare_fallback
from faultlab.recovery.exiting import forced_exit
from faultlab.recovery.watchdog import Watchdog

__all__ = ["Watchdog", "abort", "forced_exit"]

_prepare_fallback()
