"""The original model, as transformers tokenizes for it and runs it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lapilli as lp
from lapilli.base.extras import needs
from lapilli.engine.dtypes import Array

with needs("compare"):
    import torch
    import transformers


class Original:
    """It never runs code that comes with a model."""

    def __init__(self, name: str) -> None:
        self.name = name

    def tokenizers(self, text: str) -> Iterator[Any]:
        """Yield `AutoTokenizer`'s and then tokenizer.json's as it is, if they can encode this text.

        The two differ where transformers rebuilds a tokenizer from its class, as for SmolLM2.
        """
        loader: Any
        for loader in (transformers.AutoTokenizer, transformers.PreTrainedTokenizerFast):
            try:
                tokenizer = loader.from_pretrained(self.name, trust_remote_code=False)
                ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
            except Exception:  # The package `tokenizers` raises no narrower class.
                continue
            if ids:
                yield tokenizer

    def states(self, ids: list[int]) -> list[Array]:
        """The first layer's input, each layer's result, and the logits, all from float32."""
        with self._loading():
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            loader: Any = transformers.AutoModelForImageTextToText
            if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                loader = transformers.AutoModelForCausalLM
            model = loader.from_pretrained(
                self.name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
            )
        layers, states = model.eval().get_decoder().layers, []

        def keep(state: Any) -> None:
            tensor = state[0] if isinstance(state, tuple) else state
            states.append(tensor[0].float().numpy().copy())

        layers[0].register_forward_pre_hook(lambda _, inputs: keep(inputs))
        for layer in layers:
            layer.register_forward_hook(lambda _, inputs, result: keep(result))
        with torch.no_grad():
            keep(model(torch.tensor([ids]), use_cache=False).logits)
        return states

    @contextmanager
    def _loading(self) -> Iterator[None]:
        logging: Any = transformers.utils.logging
        with ExitStack() as stack:
            if logging.is_progress_bar_enabled():
                logging.disable_progress_bar()
                stack.callback(logging.enable_progress_bar)
            try:
                yield
            except (ValueError, ImportError, RuntimeError) as error:
                raise lp.UnsupportedError(
                    f"transformers cannot load {self.name}: {error}"
                ) from error
