"""Mesa's drivers for AMD, Intel and NVIDIA on a machine that has none of their cards.

Mesa's drm-shim stands in for the kernel. A driver above it reports the card's own limits, compiles
with its real compiler and accepts submissions, but nothing is executed. Debian 12's Mesa is too
old, so a later Debian's is unpacked into the cache, with the C library that it needs.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lapilli"
HOME = CACHE / "stub-cards"
# scripts/setup installs this. Debian 12's glslang and layer predate cooperative matrices.
TOOLS = CACHE / "mesa-26.2"
_ROOT = HOME / "root"
_LIBRARIES = _ROOT / "usr/lib/x86_64-linux-gnu"
_RELEASE = "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Driver(NamedTuple):
    manifest: str
    shim: str
    chip_variable: str

    @property
    def shim_file(self) -> Path:
        return _LIBRARIES / f"lib{self.shim}_noop_drm_shim.so"


RADV = Driver("radeon_icd.json", "amdgpu", "AMDGPU_GPU_ID")
NVK = Driver("nouveau_icd.json", "nouveau", "NOUVEAU_CHIPSET")
ANV = Driver("intel_icd.json", "intel", "INTEL_STUB_GPU_PLATFORM")
CARDS = {
    "amd-gcn": (RADV, "polaris10"),
    "amd-apu": (RADV, "renoir"),
    "amd-rdna2": (RADV, "navi21"),
    "amd-rdna3": (RADV, "navi31"),
    "amd-rdna4": (RADV, "gfx1201"),
    "nvidia-turing": (NVK, "160"),
    "nvidia-ampere": (NVK, "172"),
    "intel-iris-xe": (ANV, "tgl"),
    "intel-arc-a": (ANV, "dg2"),
    "intel-arc-b": (ANV, "bmg"),
}
# The compute units of an RTX 2080 Ti and an RTX 3090, which have these chips.
NVIDIA_UNITS = {"nvidia-turing": 68, "nvidia-ampere": 82}
_UNITS_SOURCE = Path(__file__).with_name("nvidia_units.c")
_UNITS_LIBRARY = HOME / "libnvidia_units.so"


def command(card: str, program: list[str]) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that run a binary on a card. Its children get no card."""
    driver, chip = CARDS[card]
    environment = {
        **{name: value for name, value in os.environ.items() if name != "VK_ICD_FILENAMES"},
        "VK_DRIVER_FILES": str(_ROOT / "usr/share/vulkan/icd.d" / driver.manifest),
        "VK_LAYER_PATH": str(TOOLS / "share/vulkan/explicit_layer.d"),
        "LAPILLI_GLSLANG": str(TOOLS / "bin/glslang"),
        "LAPILLI_DISABLE": f"timestamps,{os.environ.get('LAPILLI_DISABLE', '')}",  # none is written
        "LAPILLI_VERIFY": "off",  # no result would pass
        "MESA_VK_IGNORE_CONFORMANCE_WARNING": "true",
        driver.chip_variable: chip,
    }
    preloaded = [driver.shim_file]
    if card in NVIDIA_UNITS:
        preloaded.insert(0, _UNITS_LIBRARY)
        environment["NOUVEAU_STUB_TPCS"] = str(NVIDIA_UNITS[card] // 2)
    loader = [
        str(_LIBRARIES / "ld-linux-x86-64.so.2"),
        *("--library-path", f"{_LIBRARIES}:{TOOLS / 'lib'}"),
        *("--preload", ":".join(map(str, preloaded))),
    ]
    return [*loader, shutil.which(program[0]) or program[0], *program[1:]], environment


def install() -> None:
    """Fetch and build what the cache lacks. The system's own packages stay as they are."""
    if not (HOME / "complete").exists():
        print("cards: fetching Mesa and building Intel's shim, once", file=sys.stderr)
        shutil.rmtree(HOME, ignore_errors=True)
        _ROOT.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            apt = _separate_apt(Path(scratch))
            packages = ["mesa-vulkan-drivers", "mesa-drm-shim"]
            _run(*apt, "install", "-dy", "-t", f"{_RELEASE}-backports", *packages)
            for package in Path(scratch, "archives").glob("*.deb"):
                _run("dpkg-deb", "--extract", package, _ROOT)
            _run(*apt, "source", "--download-only", "mesa", cwd=scratch)
            _build_intel_shim(Path(scratch))
        (HOME / "complete").touch()
    if (
        not _UNITS_LIBRARY.exists()
        or _UNITS_LIBRARY.stat().st_mtime < _UNITS_SOURCE.stat().st_mtime
    ):
        partial = _UNITS_LIBRARY.with_suffix(f".{os.getpid()}")
        _run("cc", "-shared", "-fPIC", "-Wall", "-o", partial, _UNITS_SOURCE)
        partial.replace(_UNITS_LIBRARY)


def _separate_apt(state: Path) -> list[str]:
    """An apt-get that believes that nothing is installed, and asks the system's mirror."""
    asked = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.check_output(asked, text=True).split()
    if not mirrors:
        sys.exit("cards: these need Debian on x86-64, and `apt-get update` to have been run")
    suites = [("deb", ""), ("deb", "-backports"), ("deb-src", "-backports")]
    (state / "sources.list").write_text(
        "".join(f"{k} [signed-by={_KEYRING}] {mirrors[0]} {_RELEASE}{s} main\n" for k, s in suites)
    )
    (state / "status").touch()
    for folder in ("lists", "archives"):
        (state / folder / "partial").mkdir(parents=True)
    options = {
        "Dir::Cache": state,
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": state / "lists",
        "Dir::State::status": state / "status",
        "APT::Install-Recommends": "false",
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in options.items())]
    _run(*apt, "update")
    return apt


def _build_intel_shim(folder: Path) -> None:
    """Debian packages the other two shims, but not this one."""
    source, build, tools = folder / "mesa", folder / "build", folder / "tools"
    source.mkdir()
    _run("tar", "-xf", *folder.glob("mesa_*.orig.tar.?z"), "-C", source, "--strip-components=1")
    _run(sys.executable, "-m", "venv", tools)
    _run(tools / "bin/pip", "install", "-qq", "meson", "ninja", "mako", "packaging", "pyyaml")
    options = {"tools": "drm-shim,intel", "buildtype": "plain", "opengl": "false"}
    options |= dict.fromkeys(["platforms", "gallium-drivers", "vulkan-drivers"], "")
    options |= dict.fromkeys(["egl", "gbm", "glx", "llvm", "zstd"], "disabled")
    target = f"src/intel/tools/{ANV.shim_file.name}"
    environment = os.environ | {"PATH": f"{tools / 'bin'}:{os.defpath}"}
    flags = [f"-D{name}={value}" for name, value in options.items()]
    _run("meson", "setup", "--wrap-mode=nodownload", *flags, build, source, env=environment)
    _run("ninja", "-C", build, target, env=environment)
    shutil.copy(build / target, ANV.shim_file)


def _run(*arguments: str | Path, cwd: str | None = None, env: dict[str, str] | None = None) -> None:
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=cwd, env=env)
    if done.returncode:
        sys.exit(f"cards: {arguments[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
