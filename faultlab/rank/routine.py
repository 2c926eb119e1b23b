"""Records a blocking call that a thread makes again and again, in as few steps as can be."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from faultlab.protocol import events, tap
from faultlab.protocol.observer import Call, Timeout

if TYPE_CHECKING:
    from faultlab.rank.recorder import Recorder


@dataclass(eq=False, slots=True)
class Routine:
    """See `faultlab.protocol.observer.Routine`. While it is under way, it is among the open waits."""

    recorder: Recorder
    call: Call  # of all its arrivals, so without a number
    thread: int
    timeout: Timeout
    wait_on: Callable[[Any], object]
    begins: bytes  # the lines of its two events, with times and numbers left open
    completes: bytes
    n: int = 0
    start_ns: int = 0
    work: Any = None

    # A signal handler may run, and raise, after any call. So no call comes between a change of state and
    # the writing of its event. The spool's own `write` is left for a full window, as it costs a frame.

    def begin(self, key: str | None = None) -> None:
        recorder, now_ns = self.recorder, monotonic_ns()
        member = b"" if key is None else b',"key":%b' % events.quoted(key).encode()
        line = self.begins % (now_ns, n := recorder.next_number(), member)
        self.n, self.start_ns, recorder.open_waits[n] = n, now_ns, self
        try:
            recorder.spool.window.write(line)
        except ValueError:
            recorder.spool.write(line)

    def wait(self) -> Any:
        recorder = self.recorder
        try:
            result = self.wait_on(self.work)
            line = self.completes % (monotonic_ns(), recorder.next_number(), self.n)
            del recorder.open_waits[self.n]
            self.n, self.work = 0, None
            try:
                recorder.spool.window.write(line)
            except ValueError:
                recorder.spool.write(line)
            return result
        except BaseException as error:
            self.fail(error)
            tap.let_through(error)
            raise

    def fail(self, error: BaseException) -> None:
        if self.n:
            self.recorder.end_in_error(self._close(), error)

    def need_no_wait(self) -> None:
        self.recorder.emit("return", wait=(n := self._close()), ended="passed")
        self.recorder.emit("done", call=n)

    def _close(self) -> int:
        n, self.n, self.work = self.n, 0, None
        del self.recorder.open_waits[n]
        return n
