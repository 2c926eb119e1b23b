"""Builds the virtual clock's library with the package. If there is no C compiler, it is left out."""

import runpy
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ClockLibraryHook(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root).resolve()
        library = runpy.run_path(str(root / "faultlab/harness/clock/library.py"))
        self._folder = tempfile.TemporaryDirectory()
        try:
            if version == "editable":
                library["build_in_place"]()
                return
            built = Path(self._folder.name, library["path"]().name)
            library["build"](built)
        except library["BuildError"] as error:
            self.app.display_warning(f"faultlab will run on real time only: {error}")
            return
        build_data["force_include"][str(built)] = str(library["path"]().relative_to(root))
        # The library uses nothing of Python's, so one wheel serves every version.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()
