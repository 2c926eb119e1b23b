import pytest
import torch

from faultlab.c10d import backends
from faultlab.c10d.backends import NCCL, NCCL2, ErrorHandling
from faultlab.c10d.taps.operators import POINTS


@pytest.mark.parametrize(
    ("release", "chosen"),
    [
        ((2, 13), (NCCL, NCCL, NCCL)),
        ((2, 14), (NCCL, NCCL, NCCL2)),
        ((2, 15), (NCCL2, NCCL, NCCL2)),
        ((2, 16), (NCCL2, NCCL2, NCCL2)),
    ],
)
def test_what_the_name_nccl_means(monkeypatch, release, chosen):
    for setting, backend in zip(("", "0", "1"), chosen, strict=True):
        monkeypatch.setenv("TORCH_DIST_USE_NCCL2", setting)
        assert backends.nccl_for("nccl", release) is backend
        assert backends.nccl_for("gloo", release) is None


def test_every_operator_of_this_release_that_takes_a_group_is_a_point():
    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("c10d::"))
    assert {schema.name[6:] for schema in schemas if "ProcessGroup" in str(schema)} <= set(POINTS)


def test_a_name_that_resembles_a_known_one_is_unknown():
    assert not backends.named("nccl3").is_known
    assert backends.listed_in("gloo,nccl2") == [backends.GLOO, NCCL2]


@pytest.mark.parametrize(("backend", "delay_s", "monitor_s"), [(NCCL, 60, 480), (NCCL2, 1, None)])
def test_the_defaults(backend, delay_s, monitor_s):
    handling = ErrorHandling.from_environment(backend)
    assert (handling.ends_process, handling.aborts_group) == (True, False)
    assert (handling.delay_s, handling.monitor_s) == (delay_s, monitor_s)


def test_the_older_names_of_the_variables_count_too(monkeypatch):
    monkeypatch.setenv("NCCL_BLOCKING_WAIT", "1")
    handling = ErrorHandling.from_environment(NCCL)
    assert handling.monitor_s is None
    assert not handling.has_timeout(is_blocking_call=True, is_for_ddp=False)
    assert handling.has_timeout(is_blocking_call=False, is_for_ddp=False)
