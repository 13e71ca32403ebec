"""`compare_conversion`: is a converted decoder's difference from its original noise, or a fault?

No threshold on the results can tell: a sound file in four bits is further from the original than
an exact one with a wrong rotary base. So each thing that a file consists of is held to the original
by itself: the tokenizer, the template, each tensor and each setting. Last, the original's own
weights must give transformers' states in Lapilli. If all that holds, only rounding is left.
"""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import lapilli as lp
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import engine_or_default
from lapilli.generate.specs import LONGEST_CHUNK
from lapilli.models.conversion.report import (
    ConversionReport,
    Finding,
    StageRow,
    stage_names,
    stage_of,
)
from lapilli.models.conversion.settings import compare_settings
from lapilli.models.conversion.stages import run_stages
from lapilli.models.conversion.tokens import compare_tokens
from lapilli.models.conversion.weights import TensorError, Weights
from lapilli.models.loading import DecoderSource, Name, open_decoder
from lapilli.models.registry import UnknownArchitectureError

PROMPT = (
    "A volcano is an opening in the crust of a planet, through which lava, ash and gases escape. "
    "Most lie where two plates meet or move apart. In the year 79, Vesuvius buried Pompeii under "
    "several metres of small stones, which geologists call lapilli.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)
_MOST_DEFAULT_TOKENS = 96
_SIZES = ("num_layers", "hidden_size")
# The median token's error that a card may have when it rounds a product's inputs to 16 bits.
_ENGINE_TOLERANCE = {True: 1e-3, False: 2e-2}  # by whether the weights are float32
_MOST_FAILED = 0.5  # of the tensors, beyond which the file is more likely another model's


def compare_conversion(
    model: Name,
    reference: Name,
    engine: lp.Engine | None = None,
    *,
    prompt: str | None = None,
    filename: str | None = None,
) -> ConversionReport:
    """Hold a GGUF file to the model that it was converted from, as transformers runs that.

    `model` and `filename` are as in `TextGenerator.from_pretrained`. `reference` is a folder or a
    name on the Hugging Face Hub, whose float32 weights must fit in this computer's memory.
    `prompt` is the text whose states are compared, of up to 512 tokens.
    """
    if not isinstance(prompt, str | None):
        raise lp.DTypeError(f"compare: prompt must be text, not {prompt!r:.60}")
    ours, theirs = open_decoder(model, filename=filename), _open_reference(reference)
    if findings := _other_sizes(ours, theirs):
        return ConversionReport(findings, [], [], 0, math.nan, math.nan)

    from lapilli.models.conversion.original import Original  # which loads transformers

    original, text = Original(os.path.expanduser(reference)), prompt or PROMPT
    ids, findings, notes = _compare_text_sides(ours, theirs, original.tokenizers(text), text)
    context, own_context = theirs.config.max_context, ours.config.max_context
    difference = f"The context length is {own_context} in the file and {context} in the original"
    if own_context < context:
        findings.append(Finding("settings", "", f"{difference}, so longer texts do not fit."))
        ours = replace(ours, config=replace(ours.config, max_context=context))  # for the prompt
    elif own_context > context:
        notes.append(f"{difference}. That changes nothing for a text that the original can take.")
    ids = _fitting(ids, bool(prompt), ours, theirs)

    engine, names = engine_or_default(engine, "compare"), stage_names(ours.config.num_layers)
    states = original.states(ids)
    inputs = states[:-1]
    weights = Weights(ours, theirs, engine)
    of_settings = list(compare_settings(ours, theirs, engine, ids, inputs))
    in_stages = of_settings + weights.findings + _engine_faults(theirs, engine, ids, states)
    order = {name: place for place, name in enumerate(["", *names])}
    findings += sorted(in_stages, key=lambda finding: order[finding.scope])
    if weights.share_failed > _MOST_FAILED:
        notes.append(
            f"{weights.share_failed:.0%} of the tensors differ, so the file probably comes from "
            "another checkpoint, such as a fine-tuned or a base model."
        )

    results = list(run_stages(ours, engine, ids, inputs, also_whole=True))
    failed = {finding.scope for finding in findings}
    rows = [
        _row(name, weights.errors, result, state, name in failed)
        for name, result, state in zip(names, results, states, strict=True)
    ]
    return ConversionReport(
        findings, rows, notes, len(ids), *_divergence(results[-1][1], states[-1])
    )


def _open_reference(reference: Name) -> DecoderSource:
    advice = "name the folder or repository of the model that the file was converted from"
    try:
        source = open_decoder(reference)
    except UnknownArchitectureError as error:
        raise lp.ArgumentError(
            f"compare: the reference {reference} is the wrong model: the file is a decoder, and "
            f"{error.architecture!r:.60} is no decoder that Lapilli runs; {advice}"
        ) from error
    if source.files is None:
        raise lp.ArgumentError(f"compare: the reference {source.origin} is a GGUF file; {advice}")
    return source


def _other_sizes(ours: DecoderSource, theirs: DecoderSource) -> list[Finding]:
    sizes = {name: (getattr(ours.config, name), getattr(theirs.config, name)) for name in _SIZES}
    return [
        Finding("architecture", "", f"{name} is {own} in the file and {other} in the original.")
        for name, (own, other) in sizes.items()
        if own != other
    ]


def _compare_text_sides(
    ours: DecoderSource, theirs: DecoderSource, references: Iterable[Any], text: str
) -> tuple[list[int], list[Finding], list[str]]:
    """Return the text's ids, the findings against the tokenizer that is nearest, and any notes."""
    outcomes: list[tuple[list[int], list[Finding]]] = []
    sides = None
    for reference in references:
        sides = sides or (ours.text_side()[0], theirs.text_side()[0])
        findings = list(compare_tokens(*sides, reference, text, theirs.config.vocab_size))
        outcomes.append((reference.encode(text, verbose=False), findings))
        if not findings:
            break
    if not outcomes:
        note = (
            f"transformers has no working tokenizer for {theirs.origin}, so the tokenizer and the "
            "template were NOT compared, and the prompt's bytes served as its ids."
        )
        return list(text.encode()), [], [note]
    ids, findings = min(reversed(outcomes), key=lambda outcome: len(outcome[1]))
    note = "The file follows the original's tokenizer.json, from which AutoTokenizer departs."
    return ids, findings, [note] if len(outcomes) > 1 and not findings else []


def _fitting(ids: list[int], is_users: bool, *sources: DecoderSource) -> list[int]:
    """The ids that both models can take. One that the file lacks is the tokenizer's finding."""
    ids = [token for token in ids if all(token < each.config.vocab_size for each in sources)]
    most = min(LONGEST_CHUNK, *(each.config.max_context for each in sources))
    if not ids:
        raise lp.ArgumentError("compare: the prompt has no tokens")
    if is_users and len(ids) > most:
        raise lp.LimitError(f"compare: the prompt has {len(ids)} tokens, but may have {most}")
    return ids if is_users else ids[: min(most, _MOST_DEFAULT_TOKENS)]


def _engine_faults(
    original: DecoderSource, engine: lp.Engine, ids: list[int], states: Sequence[Array]
) -> list[Finding]:
    """The first stage in which the original's own weights do not give transformers' result."""
    names = stage_names(original.config.num_layers)
    results = run_stages(original, engine, ids, states[:-1])
    for name, (result,), state in zip(names, results, states, strict=True):
        # The median passes over a token whose choice of experts was a near tie.
        error = float(np.median(_token_errors(result, state)))
        if not error <= _ENGINE_TOLERANCE[original.is_float32]:
            cause = (
                f"With the original's own weights, Lapilli's result is {error:.2g} from "
                "transformers', so the fault is not the file's. `lapilli doctor --full` checks the "
                "device."
            )
            return [Finding("engine", name, cause)]
    return []


def _row(
    name: str, tensors: list[TensorError], results: list[Array], state: Array, failed: bool
) -> StageRow:
    own = [each for each in tensors if stage_of(each.name) == name]
    types = " ".join(sorted({each.tensor.type for each in own if len(each.tensor.shape) > 1}))
    matrices = [each for each in own if len(each.tensor.shape) > 1]
    counts = [math.prod(each.tensor.shape) for each in matrices]
    errors = [[each.error for each in matrices], [each.predicted for each in matrices]]
    of_weights = [_root_mean_square(each, counts) if counts else math.nan for each in errors]
    added, error = (_root_mean_square(_token_errors(result, state)) for result in results)
    return StageRow(name, types, of_weights[0], of_weights[1], added, error, failed)


def _root_mean_square(values: Sequence[float] | Array, counts: list[int] | None = None) -> float:
    return math.sqrt(np.average(np.square(values), weights=counts))


def _token_errors(ours: Array, theirs: Array) -> Array:
    """Each token is measured by itself, since the first one's state can dwarf the others'."""
    x, y = _common_columns(ours, theirs)
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(x - y, axis=1)
        return np.where(errors == 0, 0, errors / np.linalg.norm(y, axis=1))


def _common_columns(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """Two vocabularies may be padded to different sizes."""
    width = min(ours.shape[1], theirs.shape[1])
    return ours[:, :width].astype(np.float64), theirs[:, :width].astype(np.float64)


def _divergence(ours: Array, theirs: Array) -> tuple[float, float]:
    """The mean KL divergence of our logits from theirs, and the share of equal best tokens."""
    with np.errstate(all="ignore"):
        shifted = [x - x.max(axis=1, keepdims=True) for x in _common_columns(ours, theirs)]
        q, p = (x - np.log(np.exp(x).sum(axis=1, keepdims=True)) for x in shifted)
        divergence = np.maximum(np.sum(np.exp(p) * (p - q), axis=1), 0).mean()
    return float(divergence), float(np.mean(q.argmax(axis=1) == p.argmax(axis=1)))
