"""The tokens that llama.cpp knows by their names.

A model's files often name only one of the tokens with which it ends an answer, and a GGUF file
may give a control token the wrong type. These names make up for both.
"""

from collections.abc import Collection, Mapping

_BAR = "\uff5c"  # DeepSeek's names have this wide bar
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[e~["),
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    f"<{_BAR}end\u2581of\u2581sentence{_BAR}>",
)
# The tokens for filling in the middle of code, under the names of their keys in GGUF.
_FILL_IN_THE_MIDDLE = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", "\u2581<PRE>", "<|prefix|>"),
        *("<|code_prefix|>", "<|plamo:fim_prefix|>", f"<{_BAR}fim\u2581begin{_BAR}>"),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<SUF>", "\u2581<SUF>", "<|suffix|>"),
        *("<|code_suffix|>", "<|plamo:fim_suffix|>", f"<{_BAR}fim\u2581hole{_BAR}>"),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<MID>", "\u2581<MID>", "<|middle|>"),
        *("<|code_middle|>", "<|plamo:fim_middle|>", f"<{_BAR}fim\u2581end{_BAR}>"),
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
FILL_ROLES = tuple(_FILL_IN_THE_MIDDLE)
ENDING_FILL_ROLES = ("fim_pad", "fim_rep", "fim_sep")
# The markers of gpt-oss's Harmony format, which stay in an answer's text so that it can be parsed.
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


def ends_by_name(ids: Mapping[str, int], special: Collection[int], bos_token: str) -> set[int]:
    """Return the tokens whose names say that they end an answer."""
    names = {name for name in _ENDS if name in ids}
    if end_continues(ids):
        names.discard("<|end|>")
    # Qwen2 and Gemma have `</s>` as the HTML tag. There it is no special token, and has no `<s>`
    # to answer to.
    if "</s>" in names and ids["</s>"] not in special and bos_token != "<s>":
        names.remove("</s>")
    return {ids[name] for name in names}


def end_continues(names: Collection[str]) -> bool:
    """Whether `<|end|>` ends only one of an answer's several messages, as it does in Harmony."""
    calls = "<|call|>" in names or "<|calls|>" in names
    return calls and ("<|return|>" in names or "<|flush|>" in names)


def fill_tokens_by_name(ids: Mapping[str, int]) -> dict[str, int]:
    """Return the token for each role in filling in the middle, where the vocabulary has one."""
    return {
        role: ids[name]
        for role, names in _FILL_IN_THE_MIDDLE.items()
        for name in reversed(names)
        if name in ids
    }
