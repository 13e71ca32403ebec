"""GLSL to SPIR-V: glslang in a subprocess, behind a cache and the modules that a wheel carries."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lapilli.base import settings
from lapilli.base.errors import CompileError
from lapilli.base.files import BlobCache
from lapilli.base.parallel import on_all_cores
from lapilli.engine.lowering.kernel import SHADERS, Kernel, Variant

PREBUILT = SHADERS / "spirv"
BUILT_BY = "glslang-version"  # the file there that says which compiler made the modules
FETCHED = Path(sys.prefix) / "glslang"  # where `scripts/setup` puts a recent one
_ADVICE = {
    "linux": "`apt install glslang-tools`, `dnf install glslang` or `pacman -S glslang`",
    "win32": "the Vulkan SDK (`winget install KhronosGroup.VulkanSDK`)",
    "darwin": "`brew install glslang`",
}
INSTALL_ADVICE = (
    f"get glslang with {_ADVICE.get(sys.platform, _ADVICE['linux'])}, "
    "or set LAPILLI_GLSLANG to its path"
)
_UPGRADE_ADVICE = (
    "run `scripts/setup` in a clone, install Lapilli again where conda-forge can be reached, or "
    "set LAPILLI_GLSLANG to a recent glslang, such as conda-forge's or the Vulkan SDK's"
)
_MESSAGE = re.compile(r"ERROR: ([^:\n]+):(\d+): (.*)")
_HEADER_WORDS, _OP_NAMES, _OP_FUNCTION = 5, (5, 6), 54
_TIMEOUT_SECONDS = 120
_FIRST_VERSIONS = {
    "cooperative_matrix": ("GL_KHR_cooperative_matrix", (12, 3)),
    "cooperative_bfloat16": ("GL_EXT_bfloat16", (15, 3)),
    "integer_dot": ("GL_EXT_spirv_intrinsics", (11, 13)),
}


def source_key(variant: Variant) -> str:
    """Names all that decides a module but the compiler: source, includes, defines and target."""
    return hashlib.sha256(f"{_environment(variant)} nameless\n{variant.text}".encode()).hexdigest()[
        :32
    ]


def _environment(variant: Variant) -> str:
    return "vulkan1.2" if "GL_KHR_cooperative_matrix" in variant.kernel.text else "vulkan1.1"


def without_names(module: bytes) -> bytes:
    """SPIR-V without the names of its functions and variables.

    MoltenVK would carry them into Metal's namespace, where one such as `decay` is ambiguous.
    """
    words, kept, at = memoryview(module).cast("I"), [module[: 4 * _HEADER_WORDS]], _HEADER_WORDS
    while at < len(words) and words[at] & 0xFFFF != _OP_FUNCTION:
        length = max(1, words[at] >> 16)
        if words[at] & 0xFFFF not in _OP_NAMES:
            kept.append(module[4 * at : 4 * (at + length)])
        at += length
    return b"".join([*kept, module[4 * at :]])


class Compiler:
    """Runs the glslang in `prefix`, else LAPILLI_GLSLANG's, `scripts/setup`'s or the system's."""

    def __init__(self, prefix: Path | None = None) -> None:
        self._named = settings.text("GLSLANG")
        folder = (prefix or FETCHED) / ("Library/bin" if os.name == "nt" else "bin")
        fetched = str(folder / ("glslang.exe" if os.name == "nt" else "glslang"))
        names = [fetched, "glslang", "glslangValidator"]
        if self._named and prefix is None:
            names = [self._named]
        self.path = next(filter(None, map(shutil.which, names)), None)
        self._cache = BlobCache(settings.cache_dir() / "spirv")

    @functools.cached_property
    def version(self) -> str:
        """Such as "12.0.0"."""
        found = re.search(r"Glslang Version: (?:\d+:)?(\S+)", self._run(["--version"]).stdout)
        if found is None:
            raise CompileError(f"{self.path} does not answer as glslang does; {INSTALL_ADVICE}")
        return found[1]

    def too_old_for(self) -> dict[str, str]:
        """The device features whose shaders this glslang cannot build, each with the reason."""
        return _newer_than(self.version)

    def lacking(self) -> dict[str, str]:
        """The features whose shaders are neither built nor carried here, each with the remedy."""
        reasons = (
            self.too_old_for()
            if self.path
            else dict.fromkeys(_FIRST_VERSIONS, "no glslang was found")
        )
        carried = _carried_features()
        lacking = {f: f"{why}; {_UPGRADE_ADVICE}" for f, why in reasons.items() if f not in carried}
        if self.path is None:
            lacking |= dict.fromkeys(("storage16", "int64", "buffer_addresses"), "needs glslang")
        return lacking

    def can_build(self, variant: Variant) -> bool:
        return self.path is not None or (PREBUILT / f"{source_key(variant)}.spv").is_file()

    def spirv(self, variant: Variant) -> bytes:
        key = source_key(variant)
        if (PREBUILT / f"{key}.spv").is_file():
            return (PREBUILT / f"{key}.spv").read_bytes()
        if self.path is None:
            raise CompileError(f"{variant.kernel.name}: {self.absence}")
        key = f"{key}-{self.version}"
        module = self._cache.get(key)
        if module is None:
            module = self.compile(variant)
            self._cache.put(key, module)
        return module

    def several(self, variants: Sequence[Variant]) -> dict[Variant, bytes]:
        """The modules of those that compile, with a glslang on each core."""
        return on_all_cores(self.spirv, variants)

    def compile(self, variant: Variant) -> bytes:
        """Run glslang, whatever the caches hold."""
        return without_names(self._build(variant))

    def with_debug_info(self, variant: Variant) -> bytes:
        """The same instructions, with the GLSL line of each and the names of the variables."""
        return self._build(variant, "-g")

    def _build(self, variant: Variant, *options: str) -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="lapilli-") as folder:
                output = Path(folder) / "module.spv"
                arguments = ["--stdin", "-S", "comp", "-V", "--target-env", _environment(variant)]
                run = self._run([*arguments, *options, "-o", str(output)], variant.text)
                if run.returncode != 0:
                    raise CompileError(_explain(variant.kernel, run.stdout + run.stderr))
                module = output.read_bytes()
        except OSError as error:
            raise CompileError(f"{variant.kernel.name}: glslang left no module: {error}") from error
        if not module.startswith(b"\x03\x02\x23\x07") or len(module) % 4:
            raise CompileError(f"{variant.kernel.name}: glslang's output is not SPIR-V")
        return module

    @property
    def absence(self) -> str:
        where = f" at {self._named} (LAPILLI_GLSLANG)" if self._named else ""
        return f"the shader compiler glslang was not found{where}; {INSTALL_ADVICE}"

    def _run(self, arguments: list[str], source: str = "") -> subprocess.CompletedProcess[str]:
        if self.path is None:
            raise CompileError(self.absence)
        try:
            return subprocess.run(
                [self.path, *arguments],
                input=source,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CompileError(f"{self.path} did not run: {error}; {INSTALL_ADVICE}") from error


def _newer_than(version: str) -> dict[str, str]:
    numbers = tuple(map(int, re.findall(r"\d+", version)))
    return {
        feature: f"glslang {version} predates {extension} ({first[0]}.{first[1]})"
        for feature, (extension, first) in _FIRST_VERSIONS.items()
        if numbers < first
    }


def _carried_features() -> set[str]:
    """Those of the features that need a recent glslang whose modules came in the wheel."""
    file = PREBUILT / BUILT_BY
    return _FIRST_VERSIONS.keys() - _newer_than(file.read_text()) if file.is_file() else set()


def _explain(kernel: Kernel, log: str) -> str:
    """glslang's complaints, each above the line that it is about."""
    lines = []
    for file, number, message in _MESSAGE.findall(log):
        if "compilation terminated" not in message:
            source = kernel.files.get(file, "").splitlines()[int(number) - 1 : int(number)]
            lines += [f"{file}:{number}: {message.strip()}", *(f"    {s.strip()}" for s in source)]
    return f"the shader {kernel.name} did not compile:\n" + ("\n".join(lines) or log.strip())
