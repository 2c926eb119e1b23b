"""The terms in which a rank records its variables, and the calls that put state back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

# What a variable is, by its type, its owner, or the way in which the program assigns to it:
# - "number": a number, None, or a tensor with one element. The next six kinds are numbers too.
# - "best": the program compares it with a value, and then replaces it by that value.
# - "running": the program updates it from its own earlier value, as it does a sum or a counter.
# - "position": a field of an object that can be iterated, such as a sampler.
# - "schedule": a field of one of torch's learning rate schedulers.
# - "custom schedule": likewise, but the program supplies the formula, which may depend on anything.
# - "scaler": a field of a GradScaler.
# - "generator": a random generator that the program holds itself.
# - "tensor": a tensor, a container of tensors, or those parameters of a module that no optimizer updates.
# - "near weights": likewise, with the shape of the weights and values close to theirs.
# - "buffer": the buffers of one name in a module, such as every `running_mean`.
Kind = Literal[
    "number", "best", "running", "position", "schedule", "custom schedule", "scaler", "generator",
    "tensor", "near weights", "buffer",
]  # fmt: skip
TENSOR_KINDS = ("tensor", "near weights", "buffer")
# The hyperparameters of the optimizer that is about to step have names such as "param_groups.0.lr".
GROUPS = "param_groups."

# What a `restore` event says:
# - "weights", "optimizer": `load_state_dict` was called for what an optimizer then updated, or for itself.
# - "missing keys": a module's `load_state_dict` found no value for some of its keys.
# - "new scheduler": a scheduler was made for an optimizer that had been loaded, and so set its rates anew.
# - "scheduler step": the program stepped a scheduler. It matters whether a save comes before that.
# - "generator": the state of a global random generator was set.
Restored = Literal["weights", "optimizer", "missing keys", "new scheduler", "scheduler step", "generator"]


class Variable(NamedTuple):
    """A variable's value at one moment."""

    kind: Kind
    # This is a number as `number_text` writes it, or else a digest. For several tensors, it is the digest of
    # one of them, by which the group can be recognized in a file.
    text: str
    sketch: Sequence[float] = ()  # of some elements of each tensor

    @property
    def value(self) -> tuple[str, tuple[float, ...]]:
        return self.text, tuple(self.sketch)


def number_text(number: float | None) -> str:
    """Write a number so that it is the same text whether it was an int, a float or a bool."""
    is_whole = isinstance(number, int) or (isinstance(number, float) and number.is_integer())
    return repr(int(number) if is_whole and number is not None else number)


def last_part(name: str) -> str:
    """Return the end of a variable's name, such as "best" for "train:self.best"."""
    return name.rpartition(".")[2].rpartition(":")[2]
