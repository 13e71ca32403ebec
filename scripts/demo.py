"""What scripts/run does once everything is set up."""

import sys
import time
from collections import Counter

import lapilli as lp
from lapilli.base.tables import table
from lapilli.cli.embed import DEFAULT_MODEL
from lapilli.cli.main import COMMANDS, main
from lapilli.cli.status import BUILDING, status
from lapilli.models import TextEncoder

QUERY = "How can I make my neural network run faster?"
SENTENCES = [
    "The volcano threw small stones over the valley.",
    "A GPU speeds up deep learning inference.",
    "Let the dough rise for an hour before baking.",
    "Half precision makes large models quicker and smaller.",
    "She trains every morning to run a faster marathon.",
]


def demo() -> None:
    texts = [QUERY, *SENTENCES]
    with status(f"loading {DEFAULT_MODEL}") as line, lp.Engine() as engine:
        encoder = TextEncoder.from_pretrained(DEFAULT_MODEL, engine)
        line.task = BUILDING
        first, again = (seconds_to_encode(encoder, texts) for _ in range(2))
        with engine.record(values="none") as trace:
            query, *vectors = encoder.encode(texts)
        line.end()
        scores = [float(vector @ query) for vector in vectors]
        print(f"Query: {QUERY}")
        for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
            print(f"  {score:6.3f}  {sentence}")
        print(f"\nModel:  {DEFAULT_MODEL}")
        print(f"Device: {engine.device}, through {engine.binding}")
        print(f"Time:   {again * 1e3:.1f} ms ({first * 1e3:.0f} ms at first, building kernels)\n")
        print(by_contract(trace))


def seconds_to_encode(encoder: TextEncoder, texts: list[str]) -> float:
    start = time.perf_counter()
    encoder.encode(texts)
    return time.perf_counter() - start


def by_contract(trace: lp.Trace) -> str:
    calls: Counter[str] = Counter()
    dispatches: Counter[str] = Counter()
    for op in trace.ops:
        name = " + ".join(part.contract.name for part in op.parts or [op])
        calls[name] += 1
        dispatches[name] += len(op.dispatches)
    rows = [(name, count, dispatches[name]) for name, count in calls.most_common()]
    rows.append(("total", calls.total(), dispatches.total()))
    return table(("contract", "ops", "dispatches"), rows, right=(1, 2))


if __name__ == "__main__":
    words = sys.argv[1:]
    if words:
        sys.exit(main(words if words[0] in COMMANDS else ["embed", *words]))
    try:
        demo()
    except lp.LapilliError as error:
        print(f"lapilli: error: {error}", file=sys.stderr)
        sys.exit(2)
