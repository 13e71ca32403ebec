"""Builds `fault_layer.c`, and gives its globals as attributes."""

import ctypes
import json
import os
import subprocess
from pathlib import Path

NAME = "VK_LAYER_LAPILLI_faults"
INTEGRATED, DISCRETE = 1, 2  # values of VkPhysicalDeviceType
_SWITCHES = [
    "device_type",
    "storage_buffers",
    "storage_range",
    "allocations",
    "heap_bytes",
    "carve_out",
    "incoherent",
    "room_bytes",
    "lose_at",
    "interrupt_at",
    "failing_submits",
    "failing_pipelines",
]


class FaultLayer:
    def __init__(self, folder):
        source, library = Path(__file__).with_suffix(".c"), folder / "libfaults.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", library, source], check=True)
        layer = {
            "name": NAME,
            "type": "GLOBAL",
            "library_path": str(library),
            "api_version": "1.3.0",
            "implementation_version": "1",
            "description": "injects faults",
        }
        manifest = {"file_format_version": "1.1.0", "layer": layer}
        (folder / "faults.json").write_text(json.dumps(manifest))
        vars(self).update(_folder=str(folder), _library=ctypes.CDLL(str(library)))

    def environment(self):
        """The variables that put the layer above any others, in instances made from then on."""
        search = "VK_LAYER_PATH" if "VK_LAYER_PATH" in os.environ else "VK_ADD_LAYER_PATH"
        return {
            name: os.pathsep.join(filter(None, [first, os.environ.get(name)]))
            for name, first in ((search, self._folder), ("VK_INSTANCE_LAYERS", NAME))
        }

    def reset(self):
        for name in _SWITCHES:
            setattr(self, name, 0)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return ctypes.c_long.in_dll(self._library, name).value

    def __setattr__(self, name, value):
        ctypes.c_long.in_dll(self._library, name).value = value
