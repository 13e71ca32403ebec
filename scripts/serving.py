"""`lapilli serve` as a process on loopback, and its benchmark.

python -m scripts.serving rates     one client beside `TextGenerator`, and four beside one
python -m scripts.serving memory    over 2,000 short requests, a tenth of them cut off
"""

import argparse
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

import lapilli as lp

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Once upon a time", "The history of Rome", "To bake bread, first", "Volcanoes form when"]
ANSWER_TOKENS = 32
_MAIN = "import sys; from lapilli.cli.main import main; sys.exit(main())"


class Server:
    """`prelude` is Python that its process runs first."""

    def __init__(self, *arguments, key="none", prelude="", environment=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [sys.executable, "-c", f"{prelude}\n{_MAIN}", "serve", "--port", "0", *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        while not (found := re.search(r"listening on (http://[\d.:]+)/v1", self.said())):
            if self.process.poll() is not None:
                raise RuntimeError(self.said())
            time.sleep(0.05)
        self.url = found[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def said(self):
        return self._log.read_text()

    def resident_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()


def rates(server, arguments):
    """Tokens a second, in turn. Each answer is greedy and streamed, and its prompt is timed too."""
    model = lp.models.TextGenerator.from_pretrained(
        arguments.model, lp.Engine(binding="direct"), quantize=arguments.quantize, context=512
    )

    def served(prompt):
        *_, last = server.client.completions.create(
            model=arguments.model,
            prompt=prompt,
            max_tokens=ANSWER_TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        return last.usage.completion_tokens

    with ThreadPoolExecutor(4) as pool:
        runs = {
            "TextGenerator": lambda: len(
                model.generate(PROMPTS[0], max_tokens=ANSWER_TOKENS, speculate=False).tokens
            ),
            "one client": lambda: served(PROMPTS[0]),
            "four clients": lambda: sum(pool.map(served, PROMPTS)),
        }
        found = {name: [] for name in runs}
        for _, (name, run) in itertools.product(range(arguments.rounds + 1), runs.items()):
            start = time.perf_counter()
            found[name].append(run() / (time.perf_counter() - start))
    for name, taken in found.items():
        print(f"{name}: {statistics.median(taken[1:]):.1f} tokens a second")
    for below, above in itertools.pairwise(found):
        ratios = [a / b for a, b in zip(found[above][1:], found[below][1:], strict=True)]
        print(f"{above} / {below}: {statistics.median(ratios):.2f}")


def memory(server, arguments):
    def ask(number):
        cut = number % 10 == 0
        options = {"prompt": f"{number} is", "max_tokens": 100 if cut else 2, "seed": number}
        with server.client.completions.create(model="", stream=True, **options) as stream:
            list(itertools.islice(stream, 1 if cut else None))

    with ThreadPoolExecutor(4) as pool:
        for start in range(0, 2000, 200):
            list(pool.map(ask, range(start, start + 200)))
            print(f"after {start + 200} requests: {server.resident_mib():.1f} MiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rates", "memory"])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--quantize")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    narrow = ["--quantize", arguments.quantize] if arguments.quantize else []
    with Server(arguments.model, "--context", "512", "--no-speculate", *narrow) as server:
        {"rates": rates, "memory": memory}[arguments.what](server, arguments)


if __name__ == "__main__":
    main()
