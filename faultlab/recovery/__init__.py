"""Error handling that gloo lacks, for any torch.distributed program. It needs no test harness."""

from faultlab.c10d.abort import abort
from faultlab.recovery.exiting import forced_exit

__all__ = ["abort", "forced_exit"]
