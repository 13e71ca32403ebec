"""`Trace.compare` on what a port returns, leaves out, or runs in the wrong mode."""

import warnings

import numpy as np
import pytest
import torch
import transformers

import lapilli as lp
from lapilli import ops
from lapilli.cli.main import main
from lapilli.models import TextGenerator
from lapilli.torch import activations
from lapilli.trace.record.stream import Narrowing
from tests.models import decoders
from tests.trace import frames, ports

X = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))


def model(nn, forward, **children):
    """A module of either library, by default with the linear layers `a` and `b`."""
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, child in (children or {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}).items():
        module.add_module(name, child)
    return module.eval()


def compared(engine, original, port, x=X, wrap=lambda port: port, keep=lambda key: True):
    port.to(engine).load_state_dict(original.state_dict(), strict=False)
    reference = {key: array for key, array in activations(original, x).items() if keep(key)}
    return ports.traced(engine, wrap(port), x).compare(reference)


def both(m, x):
    return m.b(m.a(x))


RIGHT = {
    "a child's result": both,
    "a token": lambda m, x: (both(m, x) + x)[:, 0],
    "columns": lambda m, x: (both(m, x) * 2)[..., :4],
    "a square transpose": lambda m, x: both(m, x).swapaxes(1, 2),
    "a tuple": lambda m, x: (y := both(m, x) + x, y[:, 0]),
}
# Each has the original's forward and the port's.
WRONG = {
    "no head": (lambda m, x: m.b(m.a(x)[:, 0]), lambda m, x: m.a(x)),
    "no mean": (lambda m, x: both(m, x).mean(1), both),
    "another token": (lambda m, x: both(m, x)[:, 0], lambda m, x: both(m, x)[:, -1]),
    "only a part": (both, lambda m, x: both(m, x)[..., :4]),
    "a reshape": (
        lambda m, x: both(m, x).permute(1, 0, 2),
        lambda m, x: both(m, x).reshape(8, 2, 8),
    ),
    "the last item": (both, lambda m, x: both(m, x[1:])),
    "an extra mean": (both, lambda m, x: both(m, x).mean(1)),
    "an extra factor": (both, lambda m, x: both(m, x) * 2),
    "a dropped result": (both, lambda m, x: (y := m.a(x), m.b(y))[0]),
    "a wrong first result": (
        lambda m, x: (y := both(m, x) * 2, y * 3),
        lambda m, x: (y := both(m, x) * -1, y * -6),
    ),
    "the input": (both, lambda m, x: (x, both(m, x))[0]),
    "no pooling": (lambda m, x: m.b(m.a(x[:1])[:, -1]), lambda m, x: both(m, x[:1])),
}


def then(*steps):
    """A program that calls the port, and goes on from its first result."""

    def wrap(port):
        def program(x):
            y = port(x)
            y = y[0] if isinstance(y, tuple) else y
            for step in steps:
                y = step(y)
            return y

        return program

    return wrap


PROGRAMS = {
    "eager": lambda port: port,
    "captured": lp.capture,
    "then a softmax": then(ops.softmax),
    "captured, then a loss": lambda port: then(ops.abs, ops.mean)(lp.capture(port)),
    "fused with the next ops": lambda port: lp.capture(then(ops.relu, ops.exp)(port)),
}
WRAPS = pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(wrap, id=name, marks=[pytest.mark.thorough] if "captured" in name else [])
        for name, wrap in PROGRAMS.items()
    ],
)


@WRAPS
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_port_agrees_whatever_the_program_does_next(one_engine, name, wrap):
    original, port = (model(nn, RIGHT[name]) for nn in (torch.nn, lp.nn))
    report = compared(one_engine, original, port, wrap=wrap)
    assert report.ok, str(report)
    assert not report.unpaired
    assert not report.notes
    assert not report.unpaired_scopes


@WRAPS
@pytest.mark.parametrize("name", WRONG)
def test_a_port_that_returns_something_else_fails(one_engine, name, wrap):
    theirs, ours = WRONG[name]
    report = compared(one_engine, model(torch.nn, theirs), model(lp.nn, ours), wrap=wrap)
    assert report.failures, str(report)


@pytest.mark.parametrize("keep", [lambda key: key != "", lambda key: key in ("a", "b")])
def test_the_last_module_is_missed_in_a_reference_without_the_root(one_engine, keep):
    port = model(lp.nn, lambda m, x: m.a(x))
    report = compared(one_engine, model(torch.nn, both), port, keep=keep)
    assert [row.scope for row in report.failures] == ["b"]


def test_a_narrowed_recording_need_not_reach_the_result(one_engine, monkeypatch):
    original, port = (model(nn, both) for nn in (torch.nn, lp.nn))
    port.to(one_engine).load_state_dict(original.state_dict())
    trace = ports.traced(one_engine, port.a, X)
    assert not trace.compare(activations(original, X)).ok
    monkeypatch.setenv("LAPILLI_TRACE_SCOPE", "a")
    trace.log.notes.append(Narrowing().note)
    assert trace.compare(activations(original, X)).ok


def test_a_return_adds_no_op_and_the_caller_keeps_the_view(one_engine):
    kept = []
    port = model(lp.nn, lambda m, x: kept.append(m.a(x)) or kept[0][1]).to(one_engine)
    with one_engine.record() as trace, one_engine.scope("step"):
        result = port(one_engine.matrix(X))
    assert [op.scope for op in trace.ops] == ["step/a"]
    assert result.storage is kept[0].storage
    assert [(r.after, r.scope, r.is_model, r.results[0].layout) for r in trace.log.returns] == [
        (1, "step/a", False, kept[0].layout),
        (1, "step", True, result.layout),
    ]


@pytest.mark.parametrize("program", ["then a softmax", "fused with the next ops"])
@pytest.mark.parametrize("forward", [both, WRONG["an extra mean"][1]])
@pytest.mark.parametrize("values", ["all", "inputs"])
def test_a_file_and_a_replay_keep_the_return(one_engine, tmp_path, program, forward, values):
    original, port = model(torch.nn, both), model(lp.nn, forward).to(one_engine)
    port.load_state_dict(original.state_dict())
    ports.traced(one_engine, PROGRAMS[program](port), X).save(tmp_path / "run", values=values)
    report = lp.Trace.load(tmp_path / "run").compare(activations(original, X), one_engine)
    assert not report.is_ambiguous
    assert [row.scope for row in report.failures] == ([] if forward is both else [""])


def test_a_streamed_trace_keeps_the_return(tmp_path, monkeypatch):
    monkeypatch.setenv("LAPILLI_TRACE", str(tmp_path / "run"))
    original, port = (model(nn, both) for nn in (torch.nn, lp.nn))
    with lp.Engine() as engine:
        port.to(engine).load_state_dict(original.state_dict())
        ops.softmax(port(engine.matrix(X)))
    assert lp.Trace.load(tmp_path / "run").compare(activations(original, X)).ok


@pytest.mark.parametrize("path", [("layouts",), ("names",), ("layouts", 0, "shape")])
def test_a_damaged_return_is_refused(one_engine, path):
    trace = ports.traced(one_engine, model(lp.nn, both).to(one_engine), X)
    with pytest.raises(lp.FormatError, match="RTRN"):
        lp.Trace.load(frames.edited(trace, b"RTRN", path, []))


@pytest.mark.parametrize(
    "forward", [lambda m, x: ops.softmax(both(m, x)), WRONG["an extra mean"][1]]
)
def test_ops_after_a_plain_functions_result_leave_no_verdict(one_engine, tmp_path, forward, capsys):
    original, port = (model(nn, both) for nn in (torch.nn, lp.nn))
    assert compared(one_engine, original, port, wrap=lambda port: port.forward).ok
    trace = ports.traced(one_engine, lambda x: forward(port, x), X)
    report = trace.compare(activations(original, X))
    assert (report.ok, report.is_ambiguous, report.failures) == (False, True, [])
    assert f"The {trace.ops[-1].contract.name} at" in str(report)
    trace.save(tmp_path / "run")
    lp.save(tmp_path / "reference.safetensors", activations(original, X))
    files = str(tmp_path / "run"), str(tmp_path / "reference.safetensors")
    assert main(["trace", "compare", *files]) == 2
    assert "where the model's call ends" in capsys.readouterr().err


def test_a_later_op_on_integers_alone_leaves_the_verdict(one_engine):
    original, port = (model(nn, both) for nn in (torch.nn, lp.nn))
    flags = one_engine.matrix(np.zeros(2, np.int32))

    def wrap(port):
        return lambda x: (port.forward(x), ops.concat([flags, flags]))

    assert compared(one_engine, original, port, wrap=wrap).ok


@pytest.mark.parametrize("keep", [lambda key: True, lambda key: key == ""])
@pytest.mark.parametrize("layer", [lp.nn.ReLU, lambda: lp.nn.Sequential(lp.nn.ReLU())])
def test_a_layer_that_a_plain_function_calls_is_not_the_root(one_engine, layer, keep):
    original, port = model(torch.nn, lambda m, x: both(m, x).relu() * 2), model(lp.nn, both)

    def wrap(port):
        return lambda x: layer()(port.forward(x)) * 2

    assert compared(one_engine, original, port, wrap=wrap, keep=keep).ok


def test_a_module_without_children_is_a_root_too(one_engine):
    original, port = torch.nn.ReLU(), type("Port", (lp.nn.Module,), {})()
    port.forward = ops.relu
    assert compared(one_engine, original, port, wrap=then(ops.softmax)).ok
    port.forward = lambda x: ops.relu(x).mean(1)
    assert compared(one_engine, original, port).failures


@pytest.mark.parametrize(
    "forward",
    [both, WRONG["an extra mean"][1], WRONG["only a part"][1], RIGHT["a square transpose"]],
)
def test_the_references_root_may_be_a_child_of_ours(one_engine, forward):
    def wrap(port):
        return model(lp.nn, lambda m, x: ops.softmax(m.model(x)), model=port)

    report = compared(one_engine, model(torch.nn, both), model(lp.nn, forward), wrap=wrap)
    assert (report.ok, bool(report.failures)) == (forward is both, forward is not both)


def nested(nn, forward, use=lambda y: y):
    """A model that hands what its `block` returns to a linear layer."""
    children = {"block": model(nn, forward), "head": nn.Linear(8, 8)}
    return model(nn, lambda m, x: m.head(use(m.block(x))), **children)


def blamed(report):
    return [row.scope for row in report.failures]


def residual(m, x):
    return both(m, x) + x


EAGER_AND_CAPTURED = pytest.mark.parametrize(
    "wrap", [PROGRAMS["eager"], pytest.param(lp.capture, marks=pytest.mark.thorough)]
)
# Each has the forward of the original's block and of the port's.
WRONG_VARIABLES = {
    "before the residual": (residual, lambda m, x: (h := both(m, x), h + x)[0]),
    "before the last child": (both, lambda m, x: (h := m.a(x), m.b(h))[0]),
    "the input": (both, lambda m, x: (x, both(m, x))[0]),
    "a transpose": (both, RIGHT["a square transpose"]),
}


@EAGER_AND_CAPTURED
@pytest.mark.parametrize("name", WRONG_VARIABLES)
def test_a_child_that_returns_the_wrong_value_is_blamed(one_engine, name, wrap):
    original, port = map(nested, (torch.nn, lp.nn), WRONG_VARIABLES[name])
    report = compared(one_engine, original, port, wrap=wrap)
    is_eager = wrap is PROGRAMS["eager"]
    # A capture drops the ops whose results nothing reads, which may leave the block without any.
    assert blamed(report) == (["block"] if is_eager or name != "the input" else [""]), str(report)
    if is_eager and name != "a transpose":
        assert "gives the reference's value, but ours returns another" in report.first_failure.hint


@EAGER_AND_CAPTURED
def test_a_childs_view_may_be_undone_by_its_caller(one_engine, wrap):
    port = nested(lp.nn, RIGHT["a square transpose"], lambda y: y.swapaxes(1, 2))
    report = compared(one_engine, nested(torch.nn, both), port, wrap=wrap)
    assert report.ok, str(report)


def test_a_module_that_is_no_child_does_not_end_its_callers_scope(one_engine):
    original = nested(torch.nn, lambda m, x: both(m, x).relu() * 2)
    port = nested(lp.nn, lambda m, x: lp.nn.ReLU()(both(m, x)) * 2)
    assert compared(one_engine, original, port).ok
    shorter = nested(torch.nn, lambda m, x: both(m, x).relu())
    shorter.load_state_dict(original.state_dict())
    assert blamed(compared(one_engine, shorter, port)) == ["block"]


def pair(m, x):
    return m.a(x), m.b(x)


def swapped(m, x):
    return m.b(x), m.a(x)


def by_key(*keys):
    return lambda m, x: {key: getattr(m, child)(x) for key, child in keys}


MU_LOGVAR = by_key(("mu", "a"), ("logvar", "b"))
# Each has the original's forward, the port's, and whether the port is right.
ORDERS = {
    "swapped": (pair, swapped, False),
    "nested anew": (lambda m, x: (m.a(x), None, [m.b(x)]), pair, True),
    "of two sizes": (
        lambda m, x: (m.a(x), m.b(x[0])),
        lambda m, x: (m.b(x[0]), m.a(x)),
        False,
    ),
    "one left out": (lambda m, x: (m.a(x), x * 2, m.b(x)), pair, True),
    "under each other's keys": (MU_LOGVAR, by_key(("mu", "b"), ("logvar", "a")), False),
    "keys in another order": (MU_LOGVAR, by_key(("logvar", "b"), ("mu", "a")), True),
    "a tuple for a dict": (MU_LOGVAR, swapped, True),
}


@EAGER_AND_CAPTURED
@pytest.mark.parametrize("name", ORDERS)
def test_the_roots_results_must_be_in_the_references_order(one_engine, name, wrap):
    theirs, ours, is_right = ORDERS[name]
    report = compared(one_engine, model(torch.nn, theirs), model(lp.nn, ours), wrap=wrap)
    assert blamed(report) == ([] if is_right else ["", ""]), str(report)
    assert all("The results are swapped" in row.hint for row in report.failures)


@pytest.mark.parametrize(
    ("use", "wrap"),
    [
        (lambda y: y[0], PROGRAMS["eager"]),
        (lambda y: y[0] - y[1], PROGRAMS["eager"]),
        pytest.param(lambda y: y[0] - y[1], lp.capture, marks=pytest.mark.thorough),
    ],
)
def test_a_childs_swapped_results_fail_unless_its_caller_swaps_them_back(one_engine, use, wrap):
    original = nested(torch.nn, pair, use)
    report = compared(one_engine, original, nested(lp.nn, swapped, use), wrap=wrap)
    assert set(blamed(report)) == {"block"}, str(report)
    report = compared(one_engine, original, nested(lp.nn, swapped, lambda y: use(y[::-1])), X, wrap)
    assert report.ok, str(report)


F = torch.nn.functional
# Each has the original's forward, the port's, and words of the hint.
HINTS = {
    "concatenation": (
        lambda m, x: torch.cat([m.a(x), m.b(x), x], -1),
        lambda m, x: ops.concatenate([m.b(x), m.a(x), x], -1),
        "agrees with its parts in the order [1, 0, 2].",
    ),
    "log_softmax": (
        lambda m, x: F.log_softmax(both(m, x), -1),
        both,
        "Only the reference applies log_softmax along axis 2 of [2, 8, 8] here.",
    ),
    "no relu": (lambda m, x: m.b(m.a(x).relu()), both, "Only the reference applies relu here."),
    "an extra relu": (both, lambda m, x: ops.relu(both(m, x)), "Only ours applies relu here."),
    "no gate": (
        lambda m, x: F.silu(m.a(x)) * m.b(x),
        lambda m, x: m.a(x) * m.b(x),
        "Only the reference applies silu to the result of a.",
    ),
    "an offset for each item": (
        lambda m, x: both(m, x) + x[:, :1, :1],
        both,
        "Each entry along axis 0 of [2, 8, 8] has its own offset.",
    ),
    "a dropout function": (lambda m, x: F.dropout(both(m, x)), both, "eval() on the reference"),
}


@pytest.mark.parametrize(
    ("name", "wrap"),
    [(name, PROGRAMS["eager"]) for name in HINTS] + [("concatenation", lambda port: port.forward)],
)
def test_a_mistake_in_a_modules_own_code_gets_its_hint(one_engine, name, wrap):
    theirs, ours, words = HINTS[name]
    report = compared(one_engine, model(torch.nn, theirs), model(lp.nn, ours), wrap=wrap)
    assert blamed(report) == [""]
    assert words in report.first_failure.hint


def test_a_last_module_that_is_left_out_is_named(one_engine):
    original = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LogSoftmax(-1))
    failure = compared(one_engine, original, lp.nn.Sequential(lp.nn.Linear(8, 8))).first_failure
    assert "log_softmax" in failure.hint
    assert "it comes from 1, which has no op in the trace" in failure.hint


def test_the_table_says_which_row_is_an_input(one_engine):
    report = compared(one_engine, model(torch.nn, HINTS["no relu"][0]), model(lp.nn, both))
    rows = [line.split("  ")[0] for line in str(report).splitlines() if line.startswith("the root")]
    assert rows == ["the root module (the input of b)", "the root module"]


def test_the_references_dropout_is_found_behind_a_residual(one_engine):
    def build(nn):
        return model(nn, lambda m, x: x + m.drop(m.a(x)), a=nn.Linear(8, 8), drop=nn.Dropout())

    failure = compared(one_engine, build(torch.nn).train(), build(lp.nn)).first_failure
    assert "The reference's drop is a dropout in training; call eval()" in failure.hint


def test_a_result_that_is_stored_with_its_channels_last_is_followed():
    original, port = (nn.Sequential(nn.Conv2d(4, 4, 1)) for nn in (torch.nn, lp.nn))
    x = X.reshape(2, 4, 4, 4)
    with lp.Engine("emulated:amd-rdna3") as card:
        weight = card.matrix(np.ones((4, 4, 1, 1), np.float32))
        port.to(card).load_state_dict(original.state_dict())
        trace = ports.traced(card, lp.capture(lambda x: ops.conv2d(port(x), weight)), x)
    assert not trace.ops[0].outputs[0].layout.is_contiguous
    assert trace.compare(activations(original, x)).ok


def compiled(engine, module, folder):
    torch._dynamo.reset()
    return torch.compile(module, backend="lapilli", options={"engine": engine})


def exported(engine, module, folder):
    from lapilli.onnx import InferenceSession

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (X,), folder / "model.onnx", input_names=["x"], dynamo=False)
    session = InferenceSession(folder / "model.onnx", engine=engine)
    return lambda x: session.run(None, {"x": x.numpy()})[0]


def doubled_after_a_break(x):
    torch._dynamo.graph_break()
    return x * 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("front_end", "forward"),
    [
        (compiled, lambda m, x: both(m, x) * 2 + 1),
        (compiled, lambda m, x: doubled_after_a_break(both(m, x)) + 1),
        (exported, lambda m, x: both(m, x) * 2 + 1),
    ],
    ids=["torch.compile", "a graph break", "ONNX"],
)
def test_the_front_ends_tell_what_they_return(one_engine, tmp_path, front_end, forward):
    module = model(torch.nn, forward)
    run = front_end(one_engine, module, tmp_path)
    with one_engine.record() as trace, torch.no_grad():
        ops.softmax(one_engine.matrix(run(X)))
    report = trace.compare(activations(module, X))
    assert report.ok, str(report)
    shorter = model(torch.nn, lambda m, x: both(m, x) * 2, a=module.a, b=module.b)
    assert [row.scope for row in trace.compare(activations(shorter, X)).failures] == [""]


@pytest.mark.thorough
def test_a_compiled_module_may_return_views_of_one_value(one_engine, tmp_path):
    module = model(torch.nn, lambda m, x: both(m, x).chunk(2, -1)[::-1])
    with one_engine.record() as trace:
        compiled(one_engine, module, tmp_path)(X)
    report = trace.compare(activations(module, X))
    assert (report.ok, report.unpaired) == (True, [])


def test_a_second_result_may_be_left_out_and_idle_modules_are_listed_apart(one_engine):
    def forward(m, x):
        return (y := m.drop(m.a(x))), m.pooler(y[:, 0])

    nn = torch.nn
    original = model(nn, forward, a=nn.Linear(8, 8), drop=nn.Dropout(), pooler=nn.Linear(8, 8))
    report = compared(one_engine, original, model(lp.nn, lambda m, x: m.a(x)))
    assert report.ok, str(report)
    assert (report.unpaired, report.idle) == (["pooler", "the root module (result 1)"], ["drop"])


def test_children_without_a_partner_are_named_beside_the_failure(one_engine):
    layers = {"a": lp.nn.Linear(8, 8), "out": lp.nn.Linear(8, 8)}
    port = model(lp.nn, lambda m, x: m.out(m.a(x)), **layers)
    failure = compared(one_engine, model(torch.nn, both), port).first_failure
    assert "Our out and the reference's b have no partner" in failure.hint


@pytest.mark.parametrize(
    ("layer", "trains", "words"),
    [
        (lambda nn: nn.BatchNorm1d(8), (False, True), "agrees with the running ones"),
        (lambda nn: nn.BatchNorm1d(8), (True, False), "The reference's batch norm uses"),
        (lambda nn: nn.Dropout(), (False, True), "it agrees without"),
        (lambda nn: nn.Dropout(), (True, True), "Both have dropout"),
        (lambda nn: nn.Dropout(), (True, False), "call eval() on the reference"),
    ],
)
def test_a_forgotten_eval_is_hinted_at(one_engine, layer, trains, words):
    original, port = (
        nn.Sequential(nn.Linear(8, 8), layer(nn), nn.Linear(8, 8)).train(mode)
        for nn, mode in zip((torch.nn, lp.nn), trains, strict=True)
    )
    assert words in compared(one_engine, original, port).first_failure.hint


def test_dropout_is_not_hinted_at_if_it_does_not_explain_the_difference(one_engine):
    port = model(lp.nn, lambda m, x: lp.ops.dropout(both(m, x) * x, 0.5))
    assert not compared(one_engine, model(torch.nn, both), port).first_failure.hint


@pytest.mark.thorough
def test_a_decoders_padding_and_last_rows_pair_up_and_are_noted(one_engine, tmp_path):
    folder, ids = decoders.tiny_decoder(tmp_path), np.arange(5, 42)
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    generator = TextGenerator.from_pretrained(folder, one_engine, cache_dtype="float32")
    reference = activations(original, torch.tensor(ids[None]), use_cache=False)
    with one_engine.record() as trace:
        generator.logits(ids.tolist())
    report = trace.compare(reference)
    assert report.ok, str(report)
    assert "taken for padding" in str(report)
    with one_engine.record() as trace:
        generator.generate(ids.tolist(), max_tokens=1)
    report = trace.compare(reference)
    assert report.ok, str(report)
    assert "only the last 1 of the reference's 37 rows" in report.rows[-1].note
