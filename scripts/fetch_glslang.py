"""Install conda-forge's glslang into a folder: `python scripts/fetch_glslang.py FOLDER`.

The glslang of Debian 12 predates cooperative matrices, and that of Ubuntu 24.04 predates bfloat16.
This needs only py-rattler, the conda project's own installer library, and so neither conda nor
root. `scripts/setup` and the wheel's build both run it.
"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

import rattler

SPEC = "glslang 16.*"
TIMEOUT_SECONDS = 300


async def install(prefix: Path) -> None:
    system = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], [SPEC], virtual_packages=system)
    await rattler.install(packages, prefix, show_progress=False)


def main(folder: Path) -> None:
    """The folder appears whole or not at all. glslang finds its libraries by a relative path."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        prefix = Path(scratch, "glslang")
        try:
            asyncio.run(asyncio.wait_for(install(prefix), TIMEOUT_SECONDS))
        except Exception as error:  # rattler's errors have no base class of their own
            sys.exit(f"{SPEC} was not fetched from conda-forge: {error!r}")
        shutil.rmtree(folder, ignore_errors=True)
        prefix.rename(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
