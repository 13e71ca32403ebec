"""PyTorch's own table of ops and samples, in float32, through `torch.compile(backend="lapilli")`.

    python -m scripts.opinfo [NAME...] [--samples N] [--gradients]

An entry passes if all its samples compile into one graph, which runs on the device alone and gives
eager PyTorch's results. Those with ops that we lack run with the fallback, and are compared too.
"""

import argparse
import copy
import multiprocessing
import re
import sys
import warnings
from collections import Counter
from functools import cache, partial
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as table
from torch.testing._internal import common_utils
from torch.utils import _pytree

import lapilli as lp
from lapilli.torch import backend

ENTRIES = {
    entry.full_name: entry for entry in table.op_db if entry.supports_dtype(torch.float32, "cpu")
}
TOLERANCE = 1e-4  # of each value, and of the median magnitude or 1
LEAST = 350
_UNDEFINED = re.compile("empty|fractional")  # the last may draw alike for two seeds


def _samples(entry, most, gradients):
    torch.manual_seed(0)
    found = list(entry.sample_inputs("cpu", torch.float32, requires_grad=gradients))
    picked = (
        found
        if not most or len(found) <= most
        else [found[place * (len(found) - 1) // max(most - 1, 1)] for place in range(most)]
    )
    return [([sample.input, *sample.args], sample.kwargs) for sample in picked]


def _tensors(values):
    return [leaf for leaf in _pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _leaf(tensor):
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _results(function, samples, seed, gradients):
    """What a call gives, and what becomes of its arguments."""
    samples = copy.deepcopy(_pytree.tree_map_only(torch.Tensor, _leaf, samples))
    torch.manual_seed(seed)
    results = function(samples)
    found = [results, [t.detach() for t in _tensors(samples)]]
    outputs = [t for t in _tensors(results) if t.requires_grad and not t.is_complex()]
    if gradients and outputs:
        weights = [torch.cos(torch.arange(t.numel())).reshape(t.shape).to(t) for t in outputs]
        inputs = [t for t in _tensors(samples) if t.requires_grad]
        found.append(torch.autograd.grad(outputs, inputs, weights, materialize_grads=True))
    return _pytree.tree_leaves(found)


def _difference(found, expected):
    try:
        for ours, theirs in zip(found, expected, strict=True):
            dense = isinstance(theirs, torch.Tensor) and theirs.layout == torch.strided
            sizes = theirs.detach().abs() if dense and theirs.is_floating_point() else None
            if sizes is not None:
                scale = max(sizes[sizes.isfinite()].median().nan_to_num().item(), 1)
                close = {"rtol": TOLERANCE, "atol": TOLERANCE * scale}
                torch.testing.assert_close(ours, theirs, equal_nan=True, **close)
            elif isinstance(theirs, torch.Tensor):
                torch.testing.assert_close(ours, theirs, equal_nan=True)
            else:
                assert ours == theirs, f"{ours!r} is not {theirs!r}"
    except (AssertionError, ValueError) as error:
        return " ".join(str(error).split())
    return None


def _unseeded(op, *arguments, **keywords):
    return op(*arguments, **keywords)


def _fails_anyway(function, samples):
    """With PyTorch's own kernels behind the same tracing."""
    torch._dynamo.reset()
    try:
        torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)(samples)
    except Exception:
        return True
    return False


def judge(name, most=0, gradients=False, engine=None):
    """The verdict on one entry, and its reason."""
    entry, graphs = ENTRIES[name], []
    op = entry.op

    def function(samples):
        return [op(*arguments, **keywords) for arguments, keywords in samples]

    def counted(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs, options={"engine": engine, "fallback": True})

    with (
        warnings.catch_warnings(record=True) as said,
        mock.patch.object(table, "wrapper_set_seed", _unseeded),
        common_utils.freeze_rng_state(),
    ):
        warnings.simplefilter("always")
        try:
            samples = _samples(entry, most, gradients and entry.supports_autograd)
            expected = _results(function, samples, 0, gradients)
            repeats = not _difference(_results(function, samples, 1, gradients), expected)
        except Exception as error:
            return "not judged", f"eager PyTorch raises {error!r:.150}"
        if not repeats or entry.has_nondeterministic_output or _UNDEFINED.search(name):
            return "not judged", "its values are random or undefined"
        torch._dynamo.reset()
        try:
            compiled = torch.compile(function, backend=counted, fullgraph=True, dynamic=False)
            found = _results(compiled, samples, 0, gradients)
        except lp.LapilliError as error:
            return "refused", " ".join(str(error).split())
        except torch._dynamo.exc.TorchDynamoException as error:
            return "not traced", " ".join(str(error).split())[:200]
        except Exception as error:
            verdict = "not traced" if _fails_anyway(function, samples) else "crashed"
            return verdict, f"{error!r:.300}"
    if difference := _difference(found, expected):
        return "wrong", difference
    lacking = [str(each.message) for each in said if "does not support" in str(each.message)]
    if lacking:
        causes = (
            line.split(":")[0].strip() for text in lacking for line in text.splitlines()[1:-1]
        )
        return "refused", ", ".join(causes)
    return ("passed", "") if graphs else ("not traced", "it has no graph")


@cache
def _engine():
    return lp.Engine(binding="direct")  # Kompute would build a pipeline for each sample


def _named(name, **options):
    return name, *judge(name, engine=_engine(), **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="entries; by default all")
    parser.add_argument("--samples", type=int, default=0, help="of each entry; by default all")
    parser.add_argument("--gradients", action="store_true", help="compare the gradients too")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    arguments = parser.parse_args()
    work = partial(_named, most=arguments.samples, gradients=arguments.gradients)
    verdicts = Counter()
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        for name, verdict, reason in pool.imap_unordered(work, arguments.names or ENTRIES):
            verdicts[verdict] += 1
            print(f"{verdict}: {name}{f': {reason}' * bool(reason)}", flush=True)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"{verdicts.total()} entries: {counts}")
    too_few = not arguments.names and verdicts["passed"] < LEAST
    return int(too_few or bool(verdicts["wrong"] + verdicts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
