"""An error is excused by where it came from, never by what it says."""

import pickle
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch._utils import ExceptionWrapper

from tests.support import checks_of, fault, three_steps


def failure():
    try:
        three_steps()
    except RuntimeError as error:
        return error
    return None


def mentions_nccl(error):
    raise RuntimeError("recovery needs NCCL_DEBUG to be set")


def copies_the_text(error):
    raise RuntimeError(str(error))


def raises_torchs_class(error):
    raise dist.DistBackendError("giving up")


def hands_the_text_to_a_future(error):
    future = Future()
    future.set_exception(RuntimeError(str(error)))
    future.result()


def takes_a_used_port(error):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        dist.TCPStore("127.0.0.1", taken.getsockname()[1], 1, True)


def inits_twice(error):
    dist.init_process_group("gloo")


def misuses_torch(error):
    torch.ones(2) @ torch.ones(3)


def raises_it_later(error):
    raise error


def raises_a_pickled_copy(error):
    raise pickle.loads(pickle.dumps(error))


def has_torch_pass_it_on(error):
    ExceptionWrapper((type(error), error, error.__traceback__)).reraise()


def has_a_callback_pass_it_on(error):
    future = torch.futures.Future()
    future.set_result(0)
    future.then(lambda _: raises_it_later(error)).wait()


OWN = [
    *(mentions_nccl, copies_the_text, raises_torchs_class, hands_the_text_to_a_future),
    *(takes_a_used_port, inits_twice, misuses_torch),
]
PASSED_ON = [raises_it_later, raises_a_pickled_copy, has_torch_pass_it_on, has_a_callback_pass_it_on]


@pytest.mark.parametrize("handler", OWN + PASSED_ON)
def test_after_a_lost_peer_and_after_an_injected_error(lab, handler):
    run = lab.run(lambda: handler(failure()), faults=[fault("raise", message="e")], check=False)
    origins = [rank.error.origin for rank in run.ranks]
    if handler in OWN:
        assert (checks_of(run), origins) == ({"outcome"}, [None, None])
    else:
        assert (run.verdict, origins) == ("pass", ["communication", "injected"])


@pytest.mark.parametrize("error", ["KeyError", "AttributeError", "NameError", "AssertionError"])
def test_an_injected_programming_error_is_no_bug_of_faultlabs(lab, error):
    assert lab.run(three_steps, faults=[fault("raise", error=error)]).ranks[1].error.type == error


@pytest.mark.parametrize(("own", "verdict"), [(False, "pass"), (True, "fail")])
def test_an_error_keeps_its_origin_when_a_checkpoint_sends_it_to_the_other_ranks(lab, own, verdict):
    def program():
        # This import takes a second, which the ranks of the other tests should not pay.
        from torch.distributed.checkpoint.utils import _DistWrapper

        import faultlab

        def save():
            try:
                faultlab.point("save")
            except RuntimeError as error:
                if not own:
                    raise
                raise RuntimeError(str(error)) from None

        _DistWrapper(None, True, 0).all_reduce("write", save, lambda _: None)

    assert lab.run(program, faults=[fault("raise", at="point:save")], check=False).verdict == verdict


def broken_handler():
    if failure():
        logg.error("peer lost")  # noqa: F821


def in_a_thread(work):
    threading.excepthook = lambda _: None
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def in_an_executor(work):
    with ThreadPoolExecutor() as pool:
        return pool.submit(work)


def read_and_handled(work):
    assert in_an_executor(work).exception()


@pytest.mark.parametrize(
    ("runner", "work", "fails"),
    [
        (in_a_thread, broken_handler, True),
        (in_an_executor, broken_handler, True),
        (read_and_handled, broken_handler, False),
        (in_a_thread, three_steps, False),
        (in_an_executor, three_steps, False),
    ],
)
def test_a_programming_error_counts_on_a_side_thread(lab, runner, work, fails):
    run = lab.run(lambda: runner(work) and None, faults=[fault("kill")], check=False)
    assert run.verdict == ("fail" if fails else "pass")
    if fails:
        assert run.findings[0].message.startswith("a thread of rank 0 raised NameError")


def test_an_injected_programming_error_may_end_a_side_thread(lab):
    faults = [fault("raise", rank="all", error="KeyError")]
    assert lab.run(lambda: in_a_thread(three_steps), faults=faults).verdict == "pass"
