"""Puts SPIR-V for the built-in kernels into the wheel, so that its users need no compiler."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ShaderHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory(prefix="lapilli-spirv-")
        if version == "editable":
            return
        sys.path.insert(0, self.root)
        from lapilli.conformance.variants import wheel_variants
        from lapilli.engine.runtime.compiler import BUILT_BY, INSTALL_ADVICE, PREBUILT, source_key

        compiler = self._recent_compiler()
        if compiler.path is None:
            self.app.display_warning(f"this wheel will need a compiler to run: {INSTALL_ADVICE}")
            return
        too_old = compiler.too_old_for()
        for feature, reason in too_old.items():
            self.app.display_warning(f"this wheel has no kernels for {feature}: {reason}")
        folder, variants = Path(self._scratch.name, "spirv"), wheel_variants(without=too_old)
        folder.mkdir()
        with ThreadPoolExecutor() as threads:
            modules = threads.map(compiler.spirv, variants)
            for variant, module in zip(variants, modules, strict=True):
                (folder / f"{source_key(variant)}.spv").write_bytes(module)
        (folder / BUILT_BY).write_text(compiler.version)
        place = PREBUILT.resolve().relative_to(Path(self.root).resolve())
        build_data["force_include"][str(folder)] = place.as_posix()

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()

    def _recent_compiler(self):
        """The system's glslang if it can build every kernel, and else one from conda-forge."""
        from lapilli.engine.runtime.compiler import Compiler

        compiler = Compiler()
        if compiler.path is not None and not compiler.too_old_for():
            return compiler
        prefix = Path(self._scratch.name, "glslang")
        subprocess.run([sys.executable, Path(self.root, "scripts", "fetch_glslang.py"), prefix])
        return Compiler(prefix) if prefix.exists() else compiler
