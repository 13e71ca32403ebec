"""Puts SPIR-V for the built-in kernels into the wheel, so that its users need no compiler."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ShaderHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._folder = tempfile.TemporaryDirectory(prefix="lapilli-spirv-")
        if version == "editable":
            return
        sys.path.insert(0, self.root)
        from lapilli.conformance.variants import common_variants
        from lapilli.engine.runtime.compiler import INSTALL_ADVICE, PREBUILT, Compiler, source_key

        compiler, folder = Compiler(), Path(self._folder.name)
        if compiler.path is None:
            self.app.display_warning(f"this wheel will need a compiler to run: {INSTALL_ADVICE}")
            return
        variants = common_variants()
        with ThreadPoolExecutor() as threads:
            for variant, module in zip(
                variants, threads.map(compiler.spirv, variants), strict=True
            ):
                (folder / f"{source_key(variant)}.spv").write_bytes(module)
        place = PREBUILT.resolve().relative_to(Path(self.root).resolve())
        build_data["force_include"][str(folder)] = place.as_posix()

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()
