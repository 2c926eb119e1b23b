"""Error handling that gloo lacks, for any torch.distributed program. It needs no test harness."""

from faultlab.c10d.abort import abort
from faultlab.recovery.exiting import forced_exit
from faultlab.recovery.watchdog import Watchdog

__all__ = ["Watchdog", "abort", "forced_exit"]
