"""Count what speculation gains on copying tasks, and what it wastes on free text.

The figures are counts of decoding steps and of their rows, padding included, so they hold for any
device. Plain decoding takes one step and one row for each token.
"""

import argparse

import lapilli as lp
from lapilli.models import TextGenerator

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = (
    "The ferry left the harbour at seven, carrying two lorries, a dozen cars and the morning post. "
    "Fog lay over the sound until noon, so the captain kept close to the northern shore and "
    "sounded the horn every other minute. When the island finally appeared, the passengers "
    "crowded the rail to look for the lighthouse, which had been painted red during the winter."
)
CODE = """def read_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.strip().split(",")
            scores[name] = scores.get(name, 0) + int(value)
    return sorted(scores.items(), key=lambda item: item[1], reverse=True)
"""
COPYING = [
    f"Repeat this text exactly, word for word:\n\n{PROSE}",
    f"Correct the spelling in this text:\n\n{PROSE.replace('captain', 'captian')}",
    f"Rewrite this code with the function renamed to load_scores:\n\n```python\n{CODE}```",
]
FREE = [
    "Write a short story about a lighthouse keeper.",
    "Explain how volcanoes form.",
    "What should I see on a weekend in Lisbon?",
    "Why do cats purr?",
]


def measure(model, name, prompts, **options):
    steps, tokens, results = model.scheduler.steps_by_rows, 0, []
    steps.clear()
    for prompt in prompts:
        results.append(model.generate([{"role": "user", "content": prompt}], **options))
        tokens += len(results[-1].tokens) + (results[-1].finish_reason == "stop")
    rows = sum(size * count for size, count in steps.items())
    print(
        f"{name}: {tokens} tokens in {steps.total()} steps of {rows} rows; "
        f"{tokens / steps.total():.2f} tokens a step, and {rows / tokens - 1:.1%} more rows",
        flush=True,
    )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--draft")
    parser.add_argument("--tokens", type=int, default=128, help="the most of an answer")
    parser.add_argument("--compare", action="store_true", help="decode without guesses too")
    arguments = parser.parse_args()
    engine = lp.Engine(binding="direct")
    model = TextGenerator.from_pretrained(
        arguments.model, engine, context=512, draft=arguments.draft
    )
    for name, prompts, sampling in [
        ("copying", COPYING, {}),
        ("free text, greedy", FREE, {}),
        ("free text, sampled", FREE, {"temperature": 0.7, "top_p": 0.9, "seed": 0}),
    ]:
        options = {"max_tokens": arguments.tokens, **sampling}
        results = measure(model, name, prompts, **options)
        if arguments.compare:
            plain = measure(model, "  without guesses", prompts, speculate=False, **options)
            same = sum(a == b for a, b in zip(results, plain, strict=True))
            print(f"  {same} of {len(prompts)} answers are the same")


if __name__ == "__main__":
    main()
