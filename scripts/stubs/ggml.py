"""One op on llama.cpp's Vulkan back end, through its C interface, so that its kernels are built."""

import ctypes
import subprocess
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

from scripts.stubs.drivers import CACHE

VERSION = 9222
HOME = CACHE / f"llama-{VERSION}"
_FLOAT32, _FLOAT16 = 0, 1
_BLOCKS = {"q4_0": 2, "q8_0": 8, "q4_k": 12, "q6_k": 14, "mxfp4": 39}
_FLOAT32_SUMS = 10  # GGML_PREC_F32


class _Setup(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def install() -> None:
    if not (HOME / "complete").exists():
        channel = ["--override-channels", "-c", "conda-forge"]
        command = ["micromamba", "create", "-qy", "-p", HOME, *channel, f"llama.cpp={VERSION}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        (HOME / "complete").touch()


class Graph:
    """Weights, keys and values are float16, and sums are float32, as ours are."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(str(HOME / "lib/libggml-base.so"), ctypes.RTLD_GLOBAL)
        vulkan = ctypes.CDLL(str(next(HOME.glob("*/libggml-vulkan.so"))))
        vulkan.ggml_backend_vk_init.restype = c_void_p
        self._backend = c_void_p(vulkan.ggml_backend_vk_init(c_size_t(0)))
        self._context = self._call("init", _Setup(2**24, None, True))

    def product(self, m: int, k: int, n: int, blocks: str = "") -> None:
        """A weight in blocks goes with float32 activations."""
        kinds = (_BLOCKS[blocks], _FLOAT32) if blocks else (_FLOAT16, _FLOAT16)
        operands = self._tensor(kinds[0], k, n), self._tensor(kinds[1], k, m)
        y = self._call("mul_mat", self._context, *operands)
        self._call("mul_mat_set_prec", y, c_int(_FLOAT32_SUMS))
        self._compute(y)

    def attention(self, heads: int, length: int, width: int) -> None:
        q, k, v = (self._tensor(t, width, length, heads) for t in (_FLOAT32, _FLOAT16, _FLOAT16))
        numbers = map(c_float, (width**-0.5, 0, 0))
        y = self._call("flash_attn_ext", self._context, q, k, v, c_void_p(), *numbers)
        self._call("flash_attn_ext_set_prec", y, c_int(_FLOAT32_SUMS))
        self._compute(y)

    def _tensor(self, kind: int, *sizes: int) -> c_void_p:
        return self._call(
            f"new_tensor_{len(sizes)}d", self._context, c_int(kind), *map(c_int64, sizes)
        )

    def _compute(self, result: c_void_p) -> None:
        graph = self._call("new_graph", self._context)
        self._call("build_forward_expand", graph, result)
        self._call("backend_alloc_ctx_tensors", self._context, self._backend)
        self._call("backend_graph_compute", self._backend, graph)

    def _call(self, name: str, *arguments: object) -> c_void_p:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))
