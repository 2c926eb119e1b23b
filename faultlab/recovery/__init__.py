"""Error handling that gloo lacks, for any torch.distributed program. It needs no test harness."""

# In a rank, importing torch makes faultlab import the modules below, so none of them may be half imported.
import torch  # noqa: F401

from faultlab.recovery.aborting import abort
from faultlab.recovery.aborting import prepare_fallback as _prepare_fallback
from faultlab.recovery.teardown import forced_exit
from faultlab.recovery.watchdog import Watchdog

__all__ = ["Watchdog", "abort", "forced_exit"]

_prepare_fallback()
