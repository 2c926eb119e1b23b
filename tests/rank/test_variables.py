"""The search for a program's variables, and what its source says about them."""

import gc
import sys
import types
import weakref

import pytest
import torch

from faultlab.training.recording import assignments, reachable


def found_from_caller():
    return {found.name.rpartition(":")[2]: found.kind for found in reachable.search(sys._getframe(1), set())}


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("if loss < v: v = loss", "best"),
        ("is_best = score > self.v; self.v = max(score, self.v)", "best"),
        ("if self.v is None or self.better(m, self.v): self.v = m", "best"),
        ("if loss < state['v'] - 1e-4: state['v'], waited = loss, 0", "best"),
        ("v += 1", "running"),
        ("v = 0.9 * v + 0.1 * loss", "running"),
        ("v = max(v, score)", "running"),
        ("v = evaluate()\nif v < best: best = v", None),
        ("if v < 3: v = 3", None),
        ("v = (", None),
    ],
)
def test_the_source_tells_what_a_number_carries(tmp_path, source, kind):
    (path := tmp_path / "job.py").write_text(source)
    assert assignments.kinds_in(str(path)).get("v") == kind


def test_state_is_found_by_its_type_and_nothing_of_the_programs_is_called():
    class Trainer:
        def __init__(self):
            self.seen, self.norm, self.scaler = 0, torch.nn.BatchNorm1d(2), torch.amp.GradScaler("cpu")
            self.loader = types.SimpleNamespace(generator=torch.Generator(), name="text")

        def __getattr__(self, name):
            pytest.fail(f"{name} was asked for")

        def state_dict(self):
            pytest.fail("state_dict was called")

    trainer = Trainer()
    trainer.itself = trainer
    assert {name: kind for name, kind in found_from_caller().items() if name.startswith("trainer.")} == {
        "trainer.seen": "number",
        "trainer.norm": "tensor",
        **{
            f"trainer.norm.{name}": "buffer"
            for name in ("running_mean", "running_var", "num_batches_tracked")
        },
        **{f"trainer.scaler.{name}": "scaler" for name in ("_scale", "_growth_tracker")},
        "trainer.loader.generator": "generator",
    }


def test_the_search_keeps_nothing_alive():
    def program():
        model = torch.nn.Linear(2, 2)
        reference, names = weakref.ref(model), found_from_caller()
        del model
        gc.collect()
        return "model" in names, reference()

    assert program() == (True, None)
