"""Small real models that follow a script, under the families' own chat templates.

The templates are the models' own, as the `trl` package (Apache-2.0) ships them. They are read from
there, and each keeps the licence of its model.
"""

import importlib.util
import json
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from tests.text import vocabularies


class Family(NamedTuple):
    """Its template in `trl`, and its added tokens. The first special one ends an answer."""

    template: str
    special: str
    ordinary: str = ""


_CHATML = "<|im_end|> <|im_start|>"
_QWEN = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
FAMILIES = {
    "hermes": Family("qwen3", _CHATML, _QWEN),
    "qwen_xml": Family("qwen3_5_think", _CHATML, _QWEN),
    "gemma4": Family(
        "gemma4_v10",
        '<turn|> <|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|"|> <|tool_call> '
        "<tool_call|> <|tool_response> <tool_response|>",
    ),
    "harmony": Family(
        "gptoss", "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>"
    ),
    "llama3": Family(
        "llama3_1", "<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>"
    ),
    "mistral": Family(
        "mistral_medium_3_5",
        "</s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
        "[TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]",
    ),
    "lfm2": Family(
        "lfm2_2_5_v4", _CHATML, "<think> </think> <|tool_call_start|> <|tool_call_end|>"
    ),
}
CONTEXT = 8192
_BITS, _WIDTH, _CHUNK = 12, 64, 4
# The parts of the residual stream. The first is so large that RMSNorm only scales the rest.
_CONSTANT, _RANK, _TOKEN, _STATE, _NEXT = 0, 1, slice(2, 14), slice(14, 26), slice(26, 38)
_LARGE = 2.0**14


def template(name):
    (package,) = importlib.util.find_spec("trl").submodule_search_locations
    return Path(package, "chat_templates", f"{name}.jinja").read_text("utf-8")


def answer(form, reasoning="", text="", calls=()):
    """Return what a model of this form writes after its template's default prompt.

    Llama 3 has no reasoning, and it and Harmony make one call in an answer.
    """
    if form == "harmony":
        messages = [f"<|channel|>analysis<|message|>{reasoning}"] if reasoning else []
        if text or not calls:
            messages.append(f"<|channel|>{'commentary' if calls else 'final'}<|message|>{text}")
        messages += [
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_json(values)}"
            for name, values in calls
        ]
        return "<|end|><|start|>assistant".join(messages)
    if form == "llama3":
        written = "; ".join(_json({"name": name, "parameters": values}) for name, values in calls)
        return f"{text}<|python_tag|>{written}" if text and calls else text + written
    if form == "gemma4":
        thought = reasoning and f"<|channel>thought\n{reasoning}\n<channel|>"
        written = (f"<|tool_call>call:{name}{_gemma(values)}<tool_call|>" for name, values in calls)
        return thought + text + "".join(written)
    if form == "mistral":
        written = (f"[TOOL_CALLS]{name}[ARGS]{_json(values)}" for name, values in calls)
        return (reasoning and f"[THINK]{reasoning}[/THINK]") + text + "".join(written)
    if form == "lfm2":
        listed = ", ".join(
            f"{name}({', '.join(f'{key}={_python(value)}' for key, value in values.items())})"
            for name, values in calls
        )
        written = listed and f"<|tool_call_start|>[{listed}]<|tool_call_end|>"
        return (reasoning and f"<think>{reasoning}</think>") + text + written
    if form == "hermes":
        thought = reasoning and f"<think>\n{reasoning}\n</think>\n\n"
        bodies = [_json({"name": name, "arguments": values}) for name, values in calls]
    else:
        thought = f"{reasoning}\n</think>\n\n"  # the template has opened the block
        bodies = [f"<function={name}>\n{_xml(values)}</function>" for name, values in calls]
    written = [f"<tool_call>\n{body}\n</tool_call>" for body in bodies]
    return thought + "\n".join(filter(None, [text, *written]))


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _python(value):
    return repr(value) if value is None or isinstance(value, bool) else _json(value)


def _xml(arguments):
    return "".join(
        f"<parameter={key}>\n{value if isinstance(value, str) else _json(value)}\n</parameter>\n"
        for key, value in arguments.items()
    )


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def model(folder, form, script, source=None):
    """Save a Llama of one layer that writes `script[cue]`, and then ends, when it sees `cue`.

    A cue is a word in a message. Of the cues in a prompt, the one that is last in the script wins,
    and with none the answer is empty. `form` is a `Family` or its name, and `source` another
    template for it.

    Each few characters of an answer are a token of their own, with a higher rank than those before.
    The cues and these tokens are the states. Attention finds the state of the highest rank, and the
    MLP has a unit for each state, and for each marker that follows one, which gives the next token.
    """
    family = FAMILIES[form] if isinstance(form, str) else form
    markers = [*family.special.split(), *family.ordinary.split()]
    piece = re.compile("(" + "|".join(map(re.escape, markers)) + ")")
    states, chains = [], []
    for cue, written in script.items():
        states.append(cue)
        chains.append([cue])
        for part in filter(None, piece.split(written)):
            if part in markers:
                chains[-1].append(part)
                continue
            for start in range(0, len(part), _CHUNK):
                states.append(f"{part[start : start + _CHUNK]}\ue000{len(states)}")
                chains[-1].append(states[-1])
        chains[-1].append(markers[0])
    ids = _save_tokenizer(Path(folder), family, states, list(script), source)
    _save_weights(Path(folder), ids, states, chains, markers[0])
    return folder


def tokenizer(folder, form, source=None):
    """Return Lapilli's tokenizer for a form: a token for each byte, and the added ones."""
    family = FAMILIES[form] if isinstance(form, str) else form
    _save_tokenizer(folder, family, [], [], source)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return vocabularies.load(folder)[0]


def _save_tokenizer(folder, family, states, cues, source):
    special, ordinary = ["<s>", *family.special.split()], [*family.ordinary.split(), *cues]
    names = dict.fromkeys([*special, *ordinary, *states, *(f"<0x{b:02X}>" for b in range(256))])
    ids = {name: token for token, name in enumerate(names)}
    assert len(ids) <= 2**_BITS, "the script is too long"
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], byte_fallback=True))
    decoders = tokenizers.decoders
    unnumbered = decoders.Replace(tokenizers.Regex("\ue000[0-9]+"), "")
    backend.decoder = decoders.Sequence([unnumbered, decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(special)
    backend.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in ordinary])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": special[1]}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings |= {"chat_template": source or template(family.template)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return ids


def _transitions(states, chains):
    """Return the next token for each state and marker. None stands for any other last token."""
    transitions = {}
    for chain in chains:
        for token, following in pairwise(chain):
            if token in states:
                state, marker = token, None
            else:
                marker = token
            assert (state, marker) not in transitions, f"{marker} comes twice with no text between"
            transitions[state, marker] = following
    return transitions


def _save_weights(folder, ids, states, chains, end):
    size, transitions = len(ids), _transitions(set(states), chains)
    codes = 2.0 * ((np.arange(size)[:, None] >> np.arange(_BITS)) & 1) - 1
    units = -(-len(transitions) // 32) * 32 or 32
    embedding, head = np.zeros((2, size, _WIDTH))
    query, key, value, output = np.zeros((4, _WIDTH, _WIDTH))
    gate, up, down = np.zeros((3, units, _WIDTH))
    embedding[:, _CONSTANT], embedding[:, _TOKEN] = _LARGE, codes
    embedding[[ids[state] for state in states], _RANK] = np.arange(1, len(states) + 1) / 16
    slowest = _WIDTH // 2 - 1  # RoPE leaves this dimension all but unturned
    query[slowest, _CONSTANT], key[slowest, _RANK] = 4096 / _LARGE, 1
    value[_TOKEN, _TOKEN] = output[_STATE, _TOKEN] = np.eye(_BITS)
    for unit, ((state, marker), following) in enumerate(transitions.items()):
        gate[unit, _STATE], down[unit, _NEXT] = codes[ids[state]], codes[ids[following]]
        if marker:
            gate[unit, _TOKEN] = codes[ids[marker]]
            down[unit, _NEXT] -= codes[ids[transitions[state, None]]]
        gate[unit, _CONSTANT] = (1 - np.abs(gate[unit]).sum()) / _LARGE  # 1 if all bits agree
    up[:, _CONSTANT] = 1 / _LARGE
    head[:, _NEXT], head[ids[end], _CONSTANT] = 30 * codes, 30 / _LARGE
    norm = np.full(_WIDTH, _LARGE / _WIDTH**0.5)
    layer = {"input_layernorm": norm, "post_attention_layernorm": norm}
    layer |= {"mlp.gate_proj": 32 * gate, "mlp.up_proj": up / 32, "mlp.down_proj": down.T}
    layer |= {
        f"self_attn.{name}_proj": weight
        for name, weight in zip("qkvo", (query, key, value, output), strict=True)
    }
    weights = {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    weights |= {"model.embed_tokens": embedding, "model.norm": norm, "lm_head": head}
    arrays = {f"{name}.weight": np.ascontiguousarray(w, np.float32) for name, w in weights.items()}
    save_file(arrays, folder / "model.safetensors")
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": size}
    config |= {"hidden_size": _WIDTH, "intermediate_size": units, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "rms_norm_eps": 1e-6}
    config |= {"rope_theta": 1e12, "max_position_embeddings": CONTEXT, "eos_token_id": ids[end]}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
