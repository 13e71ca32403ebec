"""`Trace.compare`, against eager PyTorch."""

import copy
import json
import linecache
import warnings

import numpy as np
import pytest
import safetensors.numpy
import torch

import lapilli as lp
from lapilli import ops
from lapilli.cli.main import main
from lapilli.torch import activations
from tests.trace import faults, ports

# For each mistake: the module to blame, words of its source line, and words of the hint.
MISTAKES = {
    "eps": ("blocks.1.norm", "self.norm(x)", "eps=1e-06, and it agrees with eps=1e-05"),
    "gelu": ("blocks.1.act", "self.act(", "Ours is GELU's approximation by tanh"),
    "transposed": ("blocks.1.attn.v", "f(x)", "[32, 32] of the linear is transposed"),
    "bias": ("blocks.1.down", "self.down(", "missing bias"),
    "other weight": ("blocks.1.up", "self.up(", ""),
    "shuffled rows": ("blocks.1.up", "self.up(", "a permutation of the reference along axis 1"),
    "interleaved rows": ("blocks.1.attn.q", "f(x)", "in each head of 16, it has interleaved"),
    "rotation": ("blocks.1.attn", "", "Our rotation takes interleaved pairs"),
    "written-out rotation": ("blocks.1.attn", "", "Our rotation takes interleaved pairs"),
    "base": ("blocks.1.attn", "", "base 100000, and it agrees with 10000."),
    "causal": ("blocks.1.attn", "", "causal only in ours"),
    "heads": ("blocks.1.attn", "", "reshape"),
    "scale": ("blocks.1", "0.25", "constant factor of 0.5."),
    "between calls": ("blocks.1", "0.125", "constant offset of 0.125."),
    "residual": ("blocks.1", "", "Only the reference adds the input of blocks.1, as a res"),
    "last residual": ("blocks.1", "", "Only the reference adds the input of blocks.1.up, as a"),
    "attention scale": ("blocks.1.attn", "", "scale=1, and it agrees with scale=0.25."),
    "no activation": ("blocks.1", "", "Only the reference applies gelu to the result of blocks"),
    "root": ("", "self.factor", "constant factor of 0.6667."),
}


@pytest.fixture(scope="module")
def original():
    model, x = ports.original()
    return model, x, activations(model, x)


@pytest.fixture
def compared(one_engine, original):
    model, x, recorded = original

    def compare(mistake=None, wrap=lambda port: port, reference=recorded, dtype="float32"):
        port = ports.ported(one_engine, model, mistake).to(dtype)
        return ports.traced(one_engine, wrap(port), x, dtype).compare(reference)

    return compare


def blamed(report):
    return [row.scope for row in report.failures]


def test_a_right_port_pairs_every_call_of_every_module(compared, original):
    report = compared()
    assert report.ok, str(report)
    assert report.first_failure is None
    called = {key for key in original[2] if not key.startswith(".")}
    assert {row.path for row in report.rows} == called
    assert [row.call for row in report.rows if row.scope == "blocks.0.twice"] == [0, 1]
    assert report.unpaired == ["blocks.0.attn (result 1)", "blocks.1.attn (result 1)"]
    assert max(row.error for row in report.rows) < 1e-5


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_blamed_on_its_module_alone_with_the_hint_that_fits(compared, mistake):
    scope, line, hint = MISTAKES[mistake]
    report = compared(mistake)
    assert not report.ok, str(report)
    assert blamed(report) == [scope]
    failure = report.first_failure
    assert hint in failure.hint
    assert bool(hint) == bool(failure.hint)
    assert failure.source.startswith("ports.py:") or "/ports.py:" in failure.source
    assert line in linecache.getline(ports.__file__, int(failure.source.rpartition(":")[2]))
    assert failure.source in str(report)
    assert failure.hint in str(report)


@pytest.mark.parametrize("mistake", [None, "eps", "gelu", "transposed", "scale", "root"])
def test_the_parts_of_fused_ops_pair_up(compared, mistake):
    report = compared(mistake, lp.capture)
    assert any(row.op.parts for row in report.rows)
    assert {row.scope for row in report.rows} == {row.scope for row in compared().rows}
    assert blamed(report) == ([MISTAKES[mistake][0]] if mistake else []), str(report)


def test_a_difference_that_later_ops_make_up_for_is_no_fault(compared):
    report = compared("permuted for the rotation")
    assert report.ok, str(report)
    assert "make up for: blocks.1.attn.q, blocks.1.attn.k" in str(report)


def quantized(format):
    def wrap(port):
        for module in port.modules():
            if isinstance(module, lp.nn.Linear):
                module.weight = lp.quantize(module.weight, format)
        return port

    return wrap


@pytest.mark.parametrize("mistake", [None, "transposed", "scale"])
@pytest.mark.parametrize(
    "noise",
    [{"dtype": "float16"}, {"wrap": quantized("q4_0")}]
    + [
        pytest.param(each, marks=pytest.mark.thorough)
        for each in ({"dtype": "bfloat16"}, {"wrap": quantized("q8_0")})
    ],
)
def test_noise_is_not_blamed_and_hides_no_mistake(compared, noise, mistake):
    report = compared(mistake, **noise)
    assert report.rows[-1].error > 1e-4
    assert blamed(report) == ([MISTAKES[mistake][0]] if mistake else []), str(report)


def test_the_rounding_of_a_bfloat16_reference_is_not_blamed(compared, original):
    model, x, _ = original
    reference = activations(copy.deepcopy(model).bfloat16(), x.bfloat16())
    plain = {key: array for key, array in reference.items() if not key.startswith(".")}
    assert compared(reference=reference).ok
    assert compared(reference=plain).ok
    assert blamed(compared("transposed", reference=reference)) == ["blocks.1.attn.v"]


@pytest.mark.thorough
@pytest.mark.parametrize("mistake", [None, "eps", "last residual", "root"])
def test_a_backward_pass_and_an_earlier_run_are_passed_over(compared, mistake):
    def step(port):
        def run(x):
            port(x * 2)
            with x.engine.scope("step"):
                lp.grad(lambda module, x: (module(x) ** 2).mean(), argnums=(0, 1))(port, x)

        return run

    report = compared(mistake, step)
    assert blamed(report) == ([MISTAKES[mistake][0]] if mistake else []), str(report)


def test_a_plain_mapping_of_tensors_in_any_order_and_under_a_prefix(compared, original):
    paths = sorted(key for key in original[2] if key and not key.startswith("."))
    plain = {f"model.{path}": torch.from_numpy(original[2][path]) for path in paths}
    assert compared(reference=plain).ok
    failure = compared("eps", reference=plain).first_failure
    assert (failure.scope, failure.path) == ("blocks.1.norm", "model.blocks.1.norm")
    failure = compared("scale", reference=plain).first_failure
    assert failure.scope == "blocks.1.down"
    assert "as in the multiply at" in failure.hint


def test_what_has_no_partner_is_listed_and_pairing_nothing_is_not_ok(compared):
    report = compared(reference={"decoder.attention": np.ones(3)})
    assert not report.ok
    assert report.first_failure is None
    assert not report.rows
    assert report.unpaired == ["decoder.attention"]
    assert "head" in report.unpaired_scopes
    assert not compared(reference={}).ok


def test_other_inputs_are_pointed_out(compared, original):
    report = compared(reference=activations(original[0], original[1].flip(0)))
    assert "the runs may have had others" in str(report)
    assert "may have had others" not in str(compared("eps"))


class Convolutions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(inplace=True)
        self.stem, self.mix = torch.nn.Sequential(*layers), torch.nn.Conv2d(8, 4, 1)
        self.stem[1].running_var += 2

    def forward(self, x):
        return self.mix(self.stem(x))


def by_hand(engine, model, x, eps=1e-5, padding=0):
    """Its last layer is a product, with the channels last."""
    conv, norm, _ = model.stem
    weight, bias, mix, mix_bias, mean, variance = (
        engine.matrix(tensor.detach().numpy())
        for tensor in (*conv.parameters(), *model.mix.parameters(), *list(norm.buffers())[:2])
    )

    def port(x):
        with engine.scope("stem"):
            with engine.scope("0"):
                x = ops.conv2d(x, weight, bias, padding=padding).transpose(0, 2, 3, 1)
            with engine.scope("1"):
                x = (x - mean) * ops.rsqrt(variance + eps)
            with engine.scope("2"):
                x = engine.matrix(ops.relu(x).numpy())  # as at a graph break
        with engine.scope("mix"):
            ops.linear(x.reshape(-1, 8), mix.reshape(4, 8), mix_bias)

    return ports.traced(engine, port, x)


def test_scopes_by_hand_with_the_channels_last(one_engine):
    model, x = Convolutions().eval(), torch.randn(2, 3, 7, 9)
    reference = activations(model, x)
    report = by_hand(one_engine, model, x).compare(reference)
    assert report.ok, str(report)
    assert not report.unpaired
    assert blamed(by_hand(one_engine, model, x, eps=1e-3).compare(reference)) == ["stem.1"]
    failure = by_hand(one_engine, model, x, padding=1).compare(reference).first_failure
    assert failure.scope == "stem.0"
    assert "the shape [2, 8, 7, 9]" in failure.hint


def through_torch_compile(engine, model, x, folder):
    torch._dynamo.reset()
    compiled = torch.compile(model, backend="lapilli", options={"engine": engine})
    with engine.record(values="all") as trace:
        compiled(x).square().mean().backward()
    return trace


def through_onnx(engine, model, x, folder):
    from lapilli.onnx import InferenceSession

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], dynamo=False)
    session = InferenceSession(folder / "model.onnx", engine=engine)
    with engine.record(values="all") as trace:
        session.run(None, {"x": x.numpy()})
    return trace


@pytest.mark.thorough
@pytest.mark.parametrize("front_end", [through_torch_compile, through_onnx])
def test_the_front_ends_pair_up(one_engine, original, tmp_path, front_end):
    model, x, reference = original
    trace = front_end(one_engine, copy.deepcopy(model), x, tmp_path)
    report = trace.compare(reference)
    assert report.ok
    assert {row.path for row in report.rows} >= {"blocks.1.twice", "head", ""}
    other = copy.deepcopy(model)
    other.blocks[1].norm.eps = 1e-6
    assert blamed(trace.compare(activations(other, x))) == ["blocks.1.norm"]
    # ONNX's exporter folds the batch norm into the convolution.
    model, x = Convolutions().eval(), torch.randn(2, 3, 7, 9)
    report = front_end(one_engine, model, x, tmp_path).compare(activations(model, x))
    assert report.ok, str(report)
    assert "mix" in {row.path for row in report.rows}


def test_a_faulty_kernel_and_an_overflow_are_blamed(one_engine, compared):
    with faults.broken(one_engine, faults.WRONG_EPS, contract="layer_norm"):
        failure = compared().first_failure
    assert failure.scope == "blocks.0.norm"
    assert "breaks its contract" in failure.hint
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)), torch.full((2, 8), 1e4)
    torch.nn.init.ones_(model[0].weight)
    port = lp.nn.Sequential(lp.nn.Linear(8, 8, bias=False)).to(one_engine, "float16")
    port.load_state_dict(model.state_dict())
    failure = (
        ports.traced(one_engine, port, x, "float16").compare(activations(model, x)).first_failure
    )
    assert failure.scope == "0"
    assert "an infinity begins" in failure.hint


def test_the_command_and_its_exit_statuses(one_engine, original, tmp_path, monkeypatch, capsys):
    model, x, reference = original
    monkeypatch.chdir(tmp_path)
    safetensors.numpy.save_file(reference, "reference")
    safetensors.numpy.save_file({"other": np.ones(3)}, "unrelated")
    ports.traced(one_engine, ports.ported(one_engine, model), x, values="inputs").save("good")
    bad = ports.traced(one_engine, lp.capture(ports.ported(one_engine, model, "scale")), x)
    bad.save("bad")
    bad.save("stripped", values="none")

    def run(line):
        return main(["trace", "compare", *line.split()]), "".join(capsys.readouterr())

    assert run("good reference")[0] == 0
    status, said = run("bad reference --json")
    assert (status, json.loads(said)["first_failure"]["scope"]) == (1, "blocks.1")
    for line, words in {
        "bad unrelated": "no module has a partner",
        "bad good": "no safetensors file",
        "reference bad": "bad is a trace and reference is not; swap them",
        "bad missing": "missing: No such file",
        "stripped reference": "has no values",
    }.items():
        status, said = run(line)
        assert status == 2
        assert words in said


@pytest.mark.parametrize(
    ("reference", "error", "words"),
    [
        ([np.ones(2)], lp.DTypeError, "but got a list"),
        ({0: np.ones(2)}, lp.DTypeError, "must be text"),
        ({"head": "text"}, lp.DTypeError, "'head'"),
        ({".calls": np.ones(3)}, lp.FormatError, "damaged"),
    ],
)
def test_a_bad_reference_is_refused(healthy, reference, error, words):
    with pytest.raises(error, match=words):
        healthy.compare(reference)


@pytest.mark.parametrize(
    ("middle", "scope", "words"),
    [
        (lambda x: x, "", "comes from 1, which has no op in the trace"),
        (lambda x: ops.relu(x.T), "", "Ours is transposed"),
        (lambda x: ops.relu(x).T * 1, "1", "Ours is transposed"),
        (lambda x: ops.dropout(ops.relu(x), 0.5), "1", "dropout"),
    ],
)
def test_a_module_that_is_left_out_transposed_or_random(one_engine, middle, scope, words):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8))
    layers = lp.nn.Sequential(lp.nn.Linear(8, 8), lp.nn.ReLU(), lp.nn.Linear(8, 8)).to(one_engine)
    layers.load_state_dict(model.state_dict())

    def port(x):
        x = layers[0](x)
        with one_engine.scope("1"):
            x = middle(x)
        layers[2](x)

    x = torch.randn(8, 8)
    report = ports.traced(one_engine, port, x).compare(activations(model, x))
    assert blamed(report) == [scope], str(report)
    assert words in report.first_failure.hint
