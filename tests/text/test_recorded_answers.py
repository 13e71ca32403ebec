"""The outputs that the `canitoolcall` package records, judged by that package's own checks.

They are replayed as text, since their ids are of tokenizers that are not here.
"""

import json
import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from canitoolcall import checks, fixtures, results

from tests.text import answers

FORMS = {"qwen3-hermes": "hermes", "qwen3-xml": "qwen_xml", "gemma4": "gemma4"}
FORMS |= {"gpt-oss": "harmony", "llama": "llama3", "mistral": "mistral"}
# The package expects the space before a call to be kept in these, and dropped in two like them.
SPACE_BEFORE_A_CALL = {"gemma4/sglang-text-before-call", "llama/l3-sglang-text-before-python-tag"}


def answer_format(fixture, family):
    """Return the format that Lapilli finds after a prompt that ends as the recording's did."""
    form, options = FORMS[fixture.family], {}
    model = next(each for each in family.reference_models if each.repo == fixture.models[0])
    ending = fixture.generation_prompt or model.default_generation_prompt
    template = None
    if ending.endswith(("</think>\n\n", "<channel|>")):
        options = {"enable_thinking": False}
    elif form == "gemma4":
        options = {"enable_thinking": True}
    elif form == "hermes" and ending.endswith("<think>\n"):
        template = "qwen3_thinking_2507"
    elif form == "qwen_xml" and "Coder" in model.repo:
        template = "qwen3_coder"
    tokenizer = answers.tokenizer(form, template)
    found = answers.build(tokenizer, tools=fixture.tools, template_kwargs=options).answer_format
    if model.variant == "v11-think-text":  # its own template tells it to write <think>
        found = replace(found, rules=replace(found.rules, thinking=found.format.thinking))
    return replace(found, special=())


def replay(fixture, family):
    found, text, draw = answer_format(fixture, family), fixture.raw_output, random.Random(0)

    def result(pieces):
        parsed = answers.parse_pieces(found, pieces, "truncated" in fixture.tags)
        calls = (results.ParsedToolCall(name, json.dumps(values)) for name, values in parsed.calls)
        return results.ParseResult(parsed.text, parsed.reasoning, tuple(calls))

    cuts = [0, *sorted(draw.sample(range(len(text)), len(text) // 4)), len(text)]
    pieces = [text[start:end] for start, end in pairwise(cuts)]
    streams = {"token": result(text), "rand:0:8": result(pieces)}
    return checks.run_checks(fixture, family, results.Observation(result([text]), streams))


def test_the_recorded_outputs_parse_as_the_manual_says():
    families, counts, differences = fixtures.load_families(), Counter(), {}
    for fixture in fixtures.load_fixtures(families=list(FORMS)):
        if "x-llama-pythonic" in fixture.tags:  # Llama 4's format
            counts["llama 4"] += 1
            continue
        rows = replay(fixture, families[fixture.family])
        status = checks.case_status(rows)
        counts[status.value] += 1
        if status != results.Status.PASS:
            differences[fixture.id] = status.value, {row.detail for row in rows if row.detail}
    print(counts, *differences.items(), sep="\n")
    assert {name: status for name, (status, _) in differences.items()} == dict.fromkeys(
        SPACE_BEFORE_A_CALL, "soft_pass"
    )
    total = counts["pass"] + counts["soft_pass"]
    assert f"{total} of {total}" in Path(__file__).parents[2].joinpath("docs/tools.md").read_text()
