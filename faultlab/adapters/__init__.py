"""The table of what faultlab knows about launchers and training libraries.

Each entry of `ADAPTERS` describes one tool, and leaves out the fields that do not apply to it. To teach
faultlab another launcher, add an entry. faultlab also imitates torchrun when it starts ranks itself, so
torchrun's environment variables have a module of their own, `faultlab.adapters.torchrun`.

Every Python process below a `command` imports this package, so it uses only the standard library.
"""

from __future__ import annotations

from typing import NamedTuple


class Adapter(NamedTuple):
    """What faultlab knows about one launcher or library."""

    name: str
    # The commands, and the modules for `python -m`, that start its launcher.
    programs: tuple[str, ...] = ()
    # Whether the launcher is torch's elastic agent and nothing more. Such a launcher only waits for its
    # workers, while any other may have timers of its own that end a hang.
    is_agent: bool = False
    # The variables in which it passes the rank and the world size, if they are not RANK and WORLD_SIZE.
    rank_variables: tuple[str, str] | None = None
    # The module that a script imports, for a library that communicates without torch.distributed.
    unsupported_module: str | None = None


ADAPTERS = (
    Adapter("torchrun", programs=("torchrun", "torch.distributed.run"), is_agent=True),
    Adapter("torch.distributed.launch", programs=("torch.distributed.launch",)),
    Adapter("Accelerate", programs=("accelerate", "accelerate-launch")),
    Adapter("DeepSpeed", programs=("deepspeed",)),
    Adapter("Slurm", rank_variables=("SLURM_PROCID", "SLURM_NTASKS")),
    Adapter(
        "Open MPI", programs=("mpirun",), rank_variables=("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    ),
    Adapter("MPICH", rank_variables=("PMI_RANK", "PMI_SIZE")),
    Adapter("mpi4py", unsupported_module="mpi4py"),
    Adapter("JAX", unsupported_module="jax"),
)


def is_launcher(program: str) -> bool:
    """Return whether `program`, the name of a command or a module, is a launcher.

    The environment cannot answer this, because a launcher is often given its node's number as RANK.
    """
    return any(program in adapter.programs for adapter in ADAPTERS)


def is_elastic_agent(program: str) -> bool:
    """Return whether `program` is a launcher that does nothing but start its workers and wait for them."""
    return any(adapter.is_agent and program in adapter.programs for adapter in ADAPTERS)
