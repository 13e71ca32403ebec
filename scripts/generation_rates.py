"""Compare this tree's rates of text generation with those of an earlier commit.

Each round runs both trees in turn, in processes of their own, on the same model and driver. The
workloads use only the public API. A ratio above 1 means that this tree is faster.

With --start it compares the seconds from a process's launch to its first token instead, where a
lower ratio is better. A cold start has empty caches, both Lapilli's and the driver's, and the warm
one that follows has what the cold one left. The model's files are in the system's cache for both.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, CONTEXT = 64, 512
CACHES = ("LAPILLI_CACHE_DIR", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH")


def load(arguments):
    import lapilli as lp
    from lapilli.models import TextGenerator

    engine = lp.Engine(binding=arguments.binding)
    quantize = None if arguments.quantize == "none" else arguments.quantize
    return TextGenerator.from_pretrained(
        arguments.model, engine, quantize=quantize, context=CONTEXT
    )


def first_token(arguments):
    """Print the clocks at the first token, in whichever tree is on the path."""
    model = load(arguments)
    model.generate("The capital of France is", max_tokens=1)
    print(json.dumps({"time": time.time(), "cpu": sum(os.times()[:4])}))


def measure(arguments):
    """Print the tokens a second of each workload, in whichever tree is on the path."""
    model = load(arguments)
    # An earlier commit may have no speculation to turn off.
    speculates = hasattr(model.generate([1], max_tokens=0), "accepted_tokens")
    plain = {"speculate": False} if speculates else {}

    def prompt(first):
        model.generate(list(range(first, first + PROMPT)), max_tokens=1)
        return PROMPT

    def generation(first, rows=1, **options):
        prompts = [[first + row] for row in range(rows)]
        results = model.generate_batch(prompts, max_tokens=arguments.tokens, **plain, **options)
        return sum(len(r.tokens) + (r.finish_reason == "stop") for r in results)

    workloads = {
        f"a prompt of {PROMPT}": prompt,
        "greedy": generation,
        "with top_p": lambda first: generation(first, temperature=0.7, top_p=0.9, seed=0),
        "a batch of four": lambda first: generation(first, rows=4),
    }
    clock, rates = time.process_time if arguments.cpu_time else time.perf_counter, {}
    for name, work in workloads.items():
        work(1000)  # this records the programs
        start = clock()
        rates[name] = work(2000) / (clock() - start)
    print(json.dumps(rates))


def measured_in(tree, card, **settings):
    command = [sys.executable, __file__, *sys.argv[1:], "--measure"]
    environment = dict(os.environ)
    if card:
        from scripts.stubs import drivers

        command, environment = drivers.command(card, command)
    environment |= settings | {"PYTHONPATH": str(tree)}
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def starts_of(tree, card):
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: str(Path(folder, name)) for name in CACHES}
        for kind in ("cold", "warm"):
            launched = time.time()
            clocks = measured_in(tree, card, **caches)
            seconds |= {kind: clocks["time"] - launched, f"{kind}, CPU time": clocks["cpu"]}
    return seconds


def compare(arguments):
    from lapilli.base.tables import table

    with tempfile.TemporaryDirectory() as earlier:
        archive = Path(earlier, "tree.tar")
        command = ["git", "archive", "-o", archive, arguments.commit, "lapilli"]
        subprocess.run(command, cwd=ROOT, check=True)
        with tarfile.open(archive) as files:
            files.extractall(earlier, filter="data")
        compileall.compile_dir(earlier, quiet=1)  # as an installation does
        figures_of = starts_of if arguments.start else measured_in
        trees = (earlier, ROOT)
        rounds = [[figures_of(t, arguments.card) for t in trees] for _ in range(arguments.rounds)]
    rows = [
        (
            name,
            f"{statistics.median(old[name] for old, _ in rounds):.1f}",
            f"{statistics.median(new[name] for _, new in rounds):.1f}",
            f"{statistics.median(new[name] / old[name] for old, new in rounds):.2f}",
        )
        for name in rounds[0][0]
    ]
    unit = "tokens a CPU second" if arguments.cpu_time else "tokens a second"
    unit = "seconds to the first token" if arguments.start else unit
    print(table((unit, arguments.commit, "this tree", "ratio"), rows, right=range(1, 4)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--quantize", default="q8_0", help="q8_0, q4_0 or none")
    parser.add_argument("--binding", default="direct")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--start", action="store_true", help="time a cold and a warm start")
    parser.add_argument("--card", help="a stub card; run this as -m scripts.generation_rates")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        (first_token if arguments.start else measure)(arguments)
    else:
        compare(arguments)


if __name__ == "__main__":
    main()
