"""The one test for "is every thread blocked?", which the clock, holds and the deadlock monitor share."""

import os
import threading

import pytest

from faultlab.harness.idleness import Reading, sample, stayed_blocked

ASLEEP = Reading("python", b"S", progress=1, ran_s=1.0)
GLOO = Reading("gloo_tcp_loop", b"S")


@pytest.mark.parametrize(
    ("before", "after", "exactly", "with_polling"),
    [
        ([ASLEEP], [ASLEEP], True, True),
        ([ASLEEP._replace(state=b"T")], [ASLEEP._replace(state=b"T")], True, True),
        ([ASLEEP], [ASLEEP._replace(state=b"R")], False, False),
        ([ASLEEP._replace(state=b"R")], [ASLEEP], False, False),
        ([ASLEEP], [ASLEEP._replace(state=b"D")], False, False),
        ([ASLEEP], [Reading()], False, False),
        ([ASLEEP], [ASLEEP, ASLEEP], False, False),
        ([ASLEEP, ASLEEP], [ASLEEP], False, False),
        ([ASLEEP], [ASLEEP._replace(progress=2, ran_s=1.001)], False, True),
        ([ASLEEP], [ASLEEP._replace(progress=2, ran_s=1.1)], False, False),
        ([GLOO], [GLOO._replace(ran_s=0.001)], True, True),
        ([GLOO], [GLOO._replace(state=b"R")], False, True),
    ],
)
def test_what_counts_as_staying_blocked(before, after, exactly, with_polling):
    before, after = dict(enumerate(before)), dict(enumerate(after))
    assert stayed_blocked(before, after) == exactly
    assert stayed_blocked(before, after, polling_s=0.01) == with_polling


def test_a_thread_whose_work_is_ignored_must_still_be_blocked():
    samples = [sample([os.getpid()], ignoring_work_of={threading.get_native_id()}) for _ in range(2)]
    assert not stayed_blocked(*samples)
