"""`Trace.compare` on what a port returns, leaves out, or runs in the wrong mode."""

import numpy as np
import pytest
import torch
import transformers

import lapilli as lp
from lapilli.models import TextGenerator
from lapilli.torch import activations
from lapilli.trace.record.stream import Narrowing
from tests.models import decoders
from tests.trace import ports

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


VIEWS = {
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
    "no pooling": (lambda m, x: m.b(m.a(x[:1])[:, -1]), lambda m, x: both(m, x[:1])),
}
WRAPS = pytest.mark.parametrize("wrap", [lambda port: port, lp.capture], ids=["eager", "captured"])


@WRAPS
@pytest.mark.parametrize("name", VIEWS)
def test_a_right_port_may_return_a_view(one_engine, name, wrap):
    original, port = (model(nn, VIEWS[name]) for nn in (torch.nn, lp.nn))
    report = compared(one_engine, original, port, wrap=wrap)
    assert report.ok, str(report)
    assert not report.unpaired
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


def test_only_a_view_in_a_trace_with_values_is_copied_and_the_caller_keeps_it(one_engine):
    kept, x = [], one_engine.matrix(X)

    def forward(m, x, index):
        kept.append(m.a(x))
        return kept[-1][index]

    port = model(lp.nn, forward).to(one_engine)
    for values, index, scopes in [
        ("all", 1, ["a", "(returned)"]),
        ("all", ..., ["a"]),
        ("none", 1, ["a"]),
    ]:
        with one_engine.record(values=values) as trace:
            result = port(x, index)
        assert [op.scope for op in trace.ops] == scopes
        assert result.storage is kept[-1].storage


def test_the_program_may_go_on_from_a_returned_view(one_engine):
    original, port = (model(nn, VIEWS["a token"]) for nn in (torch.nn, lp.nn))
    assert compared(one_engine, original, port, wrap=lambda port: lambda x: port(x) * 2).ok


def test_an_op_that_is_taken_for_a_loss_is_pointed_out(one_engine):
    original, port = (model(nn, both) for nn in (torch.nn, lp.nn))
    report = compared(one_engine, original, port, wrap=lambda port: lambda x: port(x).mean())
    assert report.ok
    assert "taken to lie outside the model" in report.notes[0]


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
    ],
)
def test_a_forgotten_eval_is_hinted_at(one_engine, layer, trains, words):
    original, port = (
        nn.Sequential(layer(nn)).train(mode)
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
