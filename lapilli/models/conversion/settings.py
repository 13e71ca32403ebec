"""Finds the settings of a converted model that differ from the original's, and what they change.

Quantisation can hide the effect of a wrong epsilon many times over. So the file's own weights run
under both settings, and the noise of those weights cancels.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import lapilli as lp
from lapilli.engine.dtypes import Array
from lapilli.generate.specs import KeysAndValues
from lapilli.models.conversion.report import Finding, stage_names
from lapilli.models.conversion.stages import run_stages
from lapilli.models.loading import DecoderSource
from lapilli.models.placement import Precision
from lapilli.models.rope import Rope
from lapilli.trace.analysis.compare.layouts import distance

# The tensors' comparison covers the first three, and the context is compared before any run.
_IGNORED = ("vocab_size", "tie_word_embeddings", "biases", "max_context", "context")
_SAME = 1e-6  # GGUF stores its numbers in float32.
_NO_EFFECT = 1e-6
_ONLY_IN_LONG_TEXTS = ("long_factors", "scaling_beta")
_WORDS = {"rope.theta": "the rotary base", "rms_norm_eps": "the epsilon"}


def compare_settings(
    ours: DecoderSource,
    theirs: DecoderSource,
    engine: lp.Engine,
    ids: list[int],
    inputs: Sequence[Array],
) -> Iterator[Finding]:
    """Yield each setting that changes a stage's result, here or in a longer text."""
    shared = [f.name for f in dataclasses.fields(ours.config) if hasattr(theirs.config, f.name)]
    differences = {
        name: list(_differences(name, getattr(ours.config, name), getattr(theirs.config, name)))
        for name in shared
        if name not in _IGNORED
    }
    # Products with narrow weights may round their inputs, which would magnify any small change.
    in_layers = frozenset(ours.tensors.only(lambda name: name.startswith("layers.")).values())
    exact = replace(ours, precision=Precision(in_float32=in_layers))
    for names in _groups(differences):
        described = "; ".join(sentence for name in names for sentence in differences[name])
        described = described[0].upper() + described[1:]
        config = replace(ours.config, **{name: getattr(theirs.config, name) for name in names})
        mended = replace(exact, config=config)
        stages = zip(
            stage_names(config.num_layers),
            run_stages(exact, engine, ids, inputs),
            run_stages(mended, engine, ids, inputs),
            strict=True,
        )
        try:
            effects = ((stage, distance(a[0], b[0])) for stage, a, b in stages)
            stage, effect = next((each for each in effects if each[1] > _NO_EFFECT), ("", 0.0))
        except (lp.FormatError, lp.UnsupportedError):  # The file's tensors do not fit that config.
            yield Finding("settings", "", f"{described}.")
            continue
        if stage:
            cause = f"{described}, which changes this stage's result by {effect:.2g}."
            yield Finding("settings", stage, cause)
        elif _windows(exact) != _windows(mended) or any(
            w in described for w in _ONLY_IN_LONG_TEXTS
        ):
            yield Finding("settings", "", f"{described}, which matters only in longer texts.")


def _windows(source: DecoderSource) -> list[int]:
    """How many tokens each layer of attention can see."""
    context, specs = source.config.max_context, source.decoder.cache_specs()
    return [min(s.window or context, context) for s in specs if isinstance(s, KeysAndValues)]


def _groups(differences: dict[str, list[str]]) -> list[list[str]]:
    """The differing settings, each alone, but for a window and the layers that have it."""
    groups: dict[str, list[str]] = {}
    for name in filter(differences.get, differences):
        groups.setdefault("sliding" if name.startswith("sliding") else name, []).append(name)
    return list(groups.values())


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[str]:
    if isinstance(ours, Rope) and isinstance(theirs, Rope):
        contexts = (1, 2**24)
        same = all(_are_same(ours.frequencies(n), theirs.frequencies(n)) for n in contexts)
        fields = ("dim", "theta", "factors", "long_factors") * (not same) + ("attention_factor",)
        for field in fields:
            yield from _differences(f"{name}.{field}", getattr(ours, field), getattr(theirs, field))
    elif dataclasses.is_dataclass(ours) and type(ours) is type(theirs):
        for key in (field.name for field in dataclasses.fields(ours) if field.compare):
            yield from _differences(f"{name}.{key}", getattr(ours, key), getattr(theirs, key))
    elif isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        keys = getattr(ours, "_fields", range(len(ours)))
        parts = (
            _differences(f"{name}.{key}", *pair)
            for key, *pair in zip(keys, ours, theirs, strict=True)
        )
        yield from next(filter(None, map(list, parts)), [])
    elif not _are_same(ours, theirs):
        words = next((words for key, words in _WORDS.items() if name.endswith(key)), "the setting")
        yield f"{words} {name} is {_shown(ours)} in the file and {_shown(theirs)} in the original"


def _are_same(ours: Any, theirs: Any) -> bool:
    if not all(isinstance(each, float | int | np.ndarray) for each in (ours, theirs)):
        return type(ours) is type(theirs) and bool(ours == theirs)
    fit = np.shape(ours) == np.shape(theirs) or not (np.ndim(ours) and np.ndim(theirs))
    return fit and np.allclose(ours, theirs, rtol=_SAME, atol=0)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"a list from {value.min():.6g} to {value.max():.6g}"
    if isinstance(value, frozenset):
        return str(sorted(value))
    return f"{value:.6g}" if isinstance(value, float) else f"{value!s:.80}"
