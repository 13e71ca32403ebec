"""The same work in eager PyTorch."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from lapilli.bench.timing import Work
from lapilli.models.families.bert import BertConfig

Arrays = Mapping[str, NDArray[Any]]


class Peer:
    """PyTorch on a kind of device, such as "cuda"."""

    def __init__(self, kind: str) -> None:
        self._torch: Any = importlib.import_module("torch")
        self._functional, self._kind = self._torch.nn.functional, kind
        self._backend = getattr(self._torch, kind)
        self._torch.backends.cudnn.allow_tf32 = False  # its float32 is then as exact as ours
        name = getattr(self._backend, "get_device_name", lambda: kind)()
        self.name = f"PyTorch {self._torch.__version__} on {name}"

    @staticmethod
    def on_gpu() -> "Peer | None":
        if importlib.util.find_spec("torch") is None:
            return None
        torch = importlib.import_module("torch")
        backends = {kind: getattr(torch, kind, None) for kind in ("cuda", "xpu", "mps")}
        kinds = [kind for kind, it in backends.items() if getattr(it, "is_available", bool)()]
        return Peer(kinds[0]) if kinds else None

    def synchronize(self) -> None:
        self._backend.synchronize()

    def op(self, name: str, arrays: Sequence[NDArray[Any]], keywords: Mapping[str, Any]) -> Work:
        functional, (x, *rest) = self._functional, map(self._tensor, arrays)
        if name == "attention":
            grouped = {"enable_gqa": True} if x.shape[1] != rest[0].shape[1] else {}
            return partial(
                functional.scaled_dot_product_attention,
                x,
                *rest,
                is_causal=keywords["causal"],
                **grouped,
            )
        if name == "softmax":
            return partial(functional.softmax, x, -1)
        shape = [x.shape[-1:]] if name.endswith("norm") else []
        return partial(getattr(functional, name), x, *shape, *rest, **keywords)

    def resnet(self, arrays: Arrays, pixels: NDArray[Any]) -> Work:
        functional, last = self._functional, self._torch.channels_last
        first = self._tensor(pixels).contiguous(memory_format=last)
        held = {name: self._tensor(array).to(first.dtype) for name, array in arrays.items()}
        held |= {name: t.contiguous(memory_format=last) for name, t in held.items() if t.ndim == 4}
        blocks = [name.removesuffix(".conv3.weight") for name in held if ".conv3." in name]

        def step(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
            weight = held[f"{conv}.weight"]
            x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
            parts = ("running_mean", "running_var", "weight", "bias")
            return functional.batch_norm(x, *(held[f"{norm}.{part}"] for part in parts))

        def forward() -> Any:
            x = functional.max_pool2d(step(first, "conv1", "bn1", 2).relu_(), 3, 2, 1)
            for name in blocks:
                stride = 2 if name.endswith(".0") and name != blocks[0] else 1
                y = step(x, f"{name}.conv1", f"{name}.bn1").relu_()
                y = step(y, f"{name}.conv2", f"{name}.bn2", stride).relu_()
                if name.endswith(".0"):
                    x = step(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
                x = step(y, f"{name}.conv3", f"{name}.bn3").add_(x).relu_()
            return functional.linear(x.mean((2, 3)), held["fc.weight"], held["fc.bias"])

        return forward

    def bert(self, arrays: Arrays, ids: NDArray[Any], config: BertConfig) -> Work:
        functional, tokens = self._functional, self._tensor(ids)
        words = self._tensor(arrays["embeddings.word_embeddings.weight"])
        held = {name: self._tensor(array).to(words.dtype) for name, array in arrays.items()}

        def linear(x: Any, name: str) -> Any:
            return functional.linear(x, held[f"{name}.weight"], held[f"{name}.bias"])

        def norm(x: Any, name: str) -> Any:
            vectors = held[f"{name}.LayerNorm.weight"], held[f"{name}.LayerNorm.bias"]
            return functional.layer_norm(x, (config.hidden_size,), *vectors, config.layer_norm_eps)

        def forward() -> Any:
            placed = held["embeddings.position_embeddings.weight"][: ids.shape[1]]
            x = norm(words[tokens] + placed, "embeddings")
            for name in (f"encoder.layer.{layer}" for layer in range(config.num_layers)):
                parts = linear(x, f"{name}.attention.self.qkv").chunk(3, 2)
                heads = (
                    part.unflatten(2, (config.num_heads, -1)).transpose(1, 2) for part in parts
                )
                y = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
                x = norm(
                    linear(y, f"{name}.attention.output.dense") + x, f"{name}.attention.output"
                )
                y = functional.gelu(linear(x, f"{name}.intermediate.dense"))
                x = norm(linear(y, f"{name}.output.dense") + x, f"{name}.output")
            return x

        return forward

    def _tensor(self, array: NDArray[Any]) -> Any:
        if array.dtype.name == "bfloat16":  # which NumPy cannot hand over
            return self._tensor(array.astype("float32")).bfloat16()
        return self._torch.from_numpy(array).to(self._kind)
