"""Sets up the sandbox and the private copy around one run, and clears them away afterwards.

A `CaseSandbox` lasts for all runs of a case. For each run it lays out a copy, gives the keeper the rules, and
listens for refusals. If a wider copy or a new cache folder would have avoided a refusal, the run starts over.
Afterwards, only the files that the job has written are kept.
"""

from __future__ import annotations

import contextlib
import getpass
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from faultlab.harness.errors import HarnessError, NeedsWiderCopy
from faultlab.harness.processes.process_tree import ProcessTree
from faultlab.harness.spec import Guard
from faultlab.history.model import History
from faultlab.protocol.events import Refused
from faultlab.protocol.plan import TREE_VARIABLE
from faultlab.sandbox import links
from faultlab.sandbox.confinement import ANY_HOST, Method, Rules, split_address
from faultlab.sandbox.harness.copies import Copies, PrivateCopy
from faultlab.sandbox.harness.named_paths import inherited_variables
from faultlab.sandbox.harness.refusals import Refusals
from faultlab.sandbox.paths import (
    SPARES_LINK,
    TEMPORARY_FOLDER,
    TEMPORARY_NAME,
    innermost,
    is_within,
    nearest_folder,
)
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import escape

_CACHE_VARIABLES = (
    "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE",
    "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH",
    "NUMBA_CACHE_DIR", "CCACHE_DIR", "UV_CACHE_DIR", "PIP_CACHE_DIR", "PYTHONPYCACHEPREFIX",
)  # fmt: skip
_HOME_VARIABLES = ("HF_HOME", "TORCH_HOME")  # People point these at a whole scratch folder.
_CACHES_IN_HOME = (".triton", ".nv", ".ccache")
_LIBRARY_CACHES = ("huggingface", "torch", "torch_extensions", "ccache", "uv", "pip")  # in ~/.cache
_SHARED_MEMORY = "/dev/shm"

# These clients would retry for minutes. Each has the variable that turns it off, and the one that moves it.
_CLIENTS = (
    ("HF_HUB_OFFLINE", "1", "HF_ENDPOINT", "https://huggingface.co"),
    ("WANDB_MODE", "disabled", "WANDB_BASE_URL", "https://api.wandb.ai"),
)

_kernel: dict[str, Any] = {}  # what `Supervisor.try_kernel` has found


class SharedFolders:
    """The folders outside a run that it may really write: caches, and the user's exceptions."""

    def __init__(self, scenario: Scenario) -> None:
        env, home = os.environ | scenario.env, os.path.expanduser("~")
        self.inductor = os.path.join(tempfile.gettempdir(), f"torchinductor_{_user_name()}")
        general = {os.path.join(home, ".cache"), env.get("XDG_CACHE_HOME", "")}
        known = [env.get(name, "") for name in _CACHE_VARIABLES]
        known.append(os.path.join(env.get("TRITON_HOME", home), ".triton"))
        known += [os.path.join(home, name) for name in _CACHES_IN_HOME]
        known += [os.path.join(folder, name) for folder in general for name in _LIBRARY_CACHES]
        if os.path.isdir(self.inductor):
            known.append(self.inductor)
        for folder in list(general):  # On a cluster, a part of a cache is often a link to a larger disk.
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                general.update(entry.path for entry in entries if entry.is_symlink())
        general.update(env.get(name, "") for name in _HOME_VARIABLES)
        never_caches = os.path.realpath(home), os.path.realpath(scenario.cwd or os.getcwd())

        def real(paths: Sequence[str] | set[str]) -> set[str]:
            """Resolve paths, and drop any that holds the home or the project, as that is no mere cache."""
            found = {os.path.realpath(path) for path in paths if os.path.isabs(path) and "${" not in path}
            return {path for path in found if not any(is_within(folder, path) for folder in never_caches)}

        exceptions = scenario.confinement.write if scenario.confinement else ()
        self.allowed = [os.path.realpath(path) for path in exceptions]
        self.mixed = sorted(real(general) - real(known) - set(self.allowed))
        self.caches = sorted(real(general) | real(known))

    def usable_caches(self) -> list[str]:
        """Return the caches that exist, or that a run could make within one that does."""
        return [cache for cache in self.caches if innermost(nearest_folder(cache), self.caches)]

    def make_cache_at(self, path: str, usable: Sequence[str]) -> bool:
        """Make the missing cache that a refused write was for. Return whether that was done."""
        for cache in self.caches:
            if cache not in usable and (is_within(path, cache) or is_within(cache, path)):
                with contextlib.suppress(OSError):
                    os.makedirs(cache, exist_ok=True)
                    return True
        return False


class CaseSandbox:
    """What the runs of a case share. `scratch` names further folders that count as their own."""

    def __init__(self, scenario: Scenario, out: Path, scratch: Sequence[Path]) -> None:
        self._out = out.resolve()
        self.shared = SharedFolders(scenario)
        self.scratch = [os.path.realpath(folder) for folder in scratch]
        self.copies = Copies(scenario, out, [*self.shared.caches, *self.shared.allowed])
        self.refusals = Refusals(self.copies.roots)

    def explain_refusals(self, scenario: Scenario, history: History, verdict: str) -> str | None:
        """Call this for each judged run. If it returns a sentence, the run is invalid for that reason."""
        is_hub_offline = "HF_HUB_OFFLINE" in _offline_variables(scenario)
        return self.refusals.explain(scenario, history, verdict, is_hub_offline=is_hub_offline)

    @contextlib.contextmanager
    def around_run(self, scenario: Scenario, work: Path, tree: ProcessTree) -> Iterator[RunSandbox]:
        """Surround the launches of one run, which works in the new folder `work`."""
        copy = PrivateCopy(self.copies, work, _spares_folder(tree, self._out), tree.folder)
        try:
            run = RunSandbox(scenario, copy, self, tree)
            with run.entered():
                yield run
        except BaseException:
            # The keeper can no longer say which files it has copied, so none is kept.
            tree.sweep()
            links.remove(copy.root)
            raise
        copy.keep_only_new_files()


class RunSandbox:
    """The sandbox of one run. With the sandbox off, it only keeps the run's writes in its private copy."""

    def __init__(self, scenario: Scenario, copy: PrivateCopy, case: CaseSandbox, tree: ProcessTree) -> None:
        self.copy, self.has_lost_a_call = copy, False
        self._scenario, self._shared, self._tree = scenario, case.shared, tree
        self.temporary, self.alias = (os.path.join(tree.folder, name) for name in (TEMPORARY_FOLDER, "copy"))
        self.caches = case.shared.usable_caches()
        is_filtered, method = _what_the_kernel_offers(scenario, tree)
        copy.lay_out(scenario.copy_exclude)
        self._rules = self._make_rules(method, case.scratch)
        self.guard = Guard() if is_filtered else None
        self.confined = (method, self._rules.enforced_folders()) if method else None

    def _make_rules(self, method: Method | None, scratch: list[str]) -> Rules:
        copy, copies, confinement = self.copy, self.copy.copies, self._scenario.confinement
        # A folder that the job is told to use is its output, and no cache, even if it lies in one.
        given = (*copies.named.paths.values(), *copies.link_targets)
        caches = [*self._shared.caches, _SHARED_MEMORY]
        outputs = [path for path in given if innermost(path, caches) not in (None, path)]
        outputs = [path for path in outputs if not innermost(path, self._shared.allowed)]
        return Rules(
            own=[os.path.dirname(copy.root), self._tree.folder],
            protected=[*copies.roots, *outputs],
            method=method,
            writable=["/dev", *scratch, *self.caches, *self._shared.allowed],
            mixed=self._shared.mixed if method else [],
            network=list(confinement.network) if confinement else [],
            temporary=self.temporary,
            clock=self._tree.loop.clock.memory_path,
        )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Give the keeper the run's rules, and afterwards take its report and empty TMPDIR."""
        keeper = self._tree.keeper
        os.makedirs(self.temporary, exist_ok=True)
        os.symlink(self.copy.root, self.alias)
        if self.guard:
            keeper.on_refused = self._on_refused
            keeper.ask("sandbox", action="begin", rules=self._rules, links=self.copy.links)
        else:
            self.copy.copy_all_links()
        with contextlib.suppress(NeedsWiderCopy):  # The keeper and its warm parents are still of use.
            yield
        self._tree.sweep()
        self.catch_up(is_over=True)
        os.remove(self.alias)
        links.remove(self.temporary)
        os.mkdir(self.temporary)  # A warm parent has this TMPDIR too.

    def catch_up(self, *, is_over: bool = False) -> None:
        """Ask the keeper what has happened to the copy."""
        if self.guard:
            report = self._tree.keeper.ask("sandbox", action="report", is_over=is_over)
            self.copy.take_back(links.Links(**report["links"]))
            self.has_lost_a_call = report["has_lost_a_call"]
        if path := self.copy.links.too_large:
            raise HarnessError(
                f"the job opens {path} for writing, and the disk has no room for a private copy of it; "
                "open it read-only, or give --out a folder on a larger disk"
            )

    def env(self, given: Mapping[str, str]) -> dict[str, str]:
        """Return a launch's variables, from those that its scenario gives. They may hold placeholders."""
        inductor = self._shared.inductor
        if not os.path.isdir(inductor):
            inductor = f"{self._tree.folder}/inductor"
        defaults = {
            "GIT_OPTIONAL_LOCKS": "0",  # Otherwise `git status` copies the repository's index for each run.
            "TORCHINDUCTOR_CACHE_DIR": inductor,  # The default is in TMPDIR, so each run would compile anew.
            **_offline_variables(self._scenario),
        }
        added = {name: value for name, value in defaults.items() if name not in os.environ}
        static = {name: value for name, value in given.items() if "${" not in value}
        moved = self.copy.redirected_variables(inherited_variables() | static, self.alias)
        added |= {name: moved[name] for name in moved.keys() - given.keys()}
        added |= {"TMPDIR": self.temporary, TREE_VARIABLE: self._tree.folder}
        replaced = {name: escape(moved[name]) for name in moved.keys() & static.keys()}
        return {name: escape(value) for name, value in added.items()} | dict(given) | replaced

    def names(self, workdir: str) -> dict[str, str]:
        """Return the run's private folders, each with the name that points and reports give it."""
        return self._with_aliases(self.copy.names() | {workdir: ""}) | {self.temporary: TEMPORARY_NAME}

    def originals(self) -> dict[str, str]:
        """Return the user's folder for each path by which the job may reach a copy of it."""
        return self._with_aliases(self.copy.names())

    def _with_aliases(self, names: dict[str, str]) -> dict[str, str]:
        root = self.copy.root
        in_copy = {folder: name for folder, name in names.items() if is_within(folder, root)}
        return names | {self.alias + folder.removeprefix(root): name for folder, name in in_copy.items()}

    def _on_refused(self, refusal: Refused) -> None:
        """Start the run over if the next one can avoid this refusal, and otherwise record it."""
        assert self.guard
        path, copy = refusal.target, self.copy
        if self.guard.must_start_over:
            return
        is_a_file = refusal.kind == "write" and os.path.isabs(path)
        if is_a_file and (
            self._shared.make_cache_at(path, self.caches) or copy.copies.widen(path, copy.widening)
        ):
            self.guard.must_start_over = True
        else:
            self.guard.refusals.append(refusal)


def _offline_variables(scenario: Scenario) -> dict[str, str]:
    """Return the variables that turn off those clients whose servers the sandbox does not let a run reach."""
    if not scenario.confinement:
        return {}
    hosts = {split_address(address)[0] for address in scenario.confinement.network}
    env = os.environ | scenario.env
    return {
        name: value
        for name, value, url_name, url in _CLIENTS
        if name not in env and hosts.isdisjoint([ANY_HOST, urlsplit(env.get(url_name, url)).hostname])
    }


def _spares_folder(tree: ProcessTree, out: Path) -> str:
    """Return where a keeper's spares lie. They are moved into a copy, so they must be on its file system."""
    device = os.stat(nearest_folder(str(out))).st_dev
    folder = os.path.join(tree.folder, SPARES_LINK.format(device))
    if device != os.stat(tree.folder).st_dev and not os.path.islink(folder):
        os.symlink(out / f".spares-{os.path.basename(tree.folder)}", folder)
    return os.path.realpath(folder)


def _what_the_kernel_offers(scenario: Scenario, tree: ProcessTree) -> tuple[bool, Method | None]:
    """Return whether the keeper can answer the run's system calls, and how the run is to be confined."""
    if not _kernel:
        _kernel.update(tree.keeper.ask("sandbox", action="try_kernel"))
    if not scenario.confinement:
        return not _kernel["no_filter"], None
    if reason := _kernel["no_filter"]:
        need = f"seccomp's notifications, from Linux 5.9 on ({reason})"
    elif reason := _kernel["no_method"]:
        need = f"Landlock, from Linux 6.2 on, or else user namespaces and Linux 5.12 ({reason})"
    else:
        return True, _kernel["method"]
    raise HarnessError(
        f"faultlab cannot protect your files and servers here, because its sandbox needs {need}; "
        "pass --no-sandbox (--fault-no-sandbox under pytest) to run the job without that protection"
    )


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return f"uid_{os.getuid()}"
