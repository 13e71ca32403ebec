"""The traps of the front ends, and models that run as they do without a profile."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

import lapilli.onnx as ort
from lapilli.generate import runner
from lapilli.models import TextGenerator
from tests.models import decoders
from tests.profiling.marks import by_mark, check_trap

FLOATS = 2**15


def session_of(engine, *operators):
    names = ["x", *(f"t{index}" for index in range(len(operators)))]
    nodes = [helper.make_node(op, [names[i]], [names[i + 1]]) for i, op in enumerate(operators)]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n"])
    graph = helper.make_graph(nodes, "g", [x], [helper.make_empty_tensor_value_info(names[-1])])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    return ort.InferenceSession(model.SerializeToString(), engine=engine)


def test_onnx_with_the_same_input(profiled):
    def script(engine, is_mended):
        session, x = session_of(engine, "Neg"), np.ones(FLOATS, np.float32)
        feed = {"x": engine.matrix(x) if is_mended else x}
        for _ in range(10):
            session.run(None, feed)  # here

    check_trap(profiled, script, "repeated-upload", "feed the matrix")


def test_onnx_with_its_outputs_as_inputs(profiled):
    def script(engine, is_mended):
        session, x = session_of(engine, "Neg"), np.ones(FLOATS, np.float32)
        run = session.run_with_ort_values if is_mended else session.run
        x = ort.OrtValue(engine.matrix(x)) if is_mended else x
        for _ in range(11):
            (x,) = run(None, {"x": x})  # here

    check_trap(profiled, script, "round-trip", "run_with_ort_values")


def test_onnx_with_new_shapes(profiled):
    def script(engine, is_mended):
        session = session_of(engine, "Neg")
        for length in range(1, 19):
            session.run(None, {"x": np.ones(32 if is_mended else length, np.float32)})  # here

    check_trap(profiled, script, "changing-shape", "17 times")


def test_onnx_with_a_session_for_each_call(profiled):
    def script(engine, is_mended):
        session = session_of(engine, "Neg")
        for _ in range(12):
            session = session if is_mended else session_of(engine, "Neg")
            session.run(None, {"x": np.ones(8, np.float32)})  # here

    check_trap(profiled, script, "capture-in-loop", "InferenceSession")


@pytest.mark.thorough
def test_shapes_that_depend_on_values_are_not_the_callers_fault(profiled):
    def script(engine):
        session = session_of(engine, "NonZero", "Neg")
        for count in range(1, 20):
            session.run(None, {"x": np.float32(np.arange(32) < count)})  # here

    profile = profiled(script)
    assert sum(each.count for each in by_mark(profile)["here"].recaptures) == 18
    assert profile.advice == []


def compiled(engine, model, **options):
    torch._dynamo.reset()
    return torch.compile(model, backend="lapilli", options={"engine": engine} | options)


@pytest.mark.thorough
def test_a_graph_break(profiled):
    def script(engine, is_mended):
        def model(x):
            y = x + 1
            if not is_mended:
                print(end="")  # here
            return y + 2

        function = compiled(engine, model)
        for _ in range(10):
            assert function(torch.ones(8)).tolist() == [4] * 8

    check_trap(profiled, script, "graph-break", "10 times")


@pytest.mark.thorough
def test_a_branch_on_a_tensor_is_named_in_plain_words(profiled):
    def script(engine, is_mended):
        def model(x):
            if is_mended or x[0] > 0:  # here
                return x + 1
            return x

        function = compiled(engine, model)
        for _ in range(10):
            function(torch.ones(8))

    check_trap(profiled, script, "graph-break", "(a branch depends on a tensor's value)")


@pytest.mark.thorough
def test_a_compiled_function_with_its_outputs_as_inputs(profiled):
    def script(engine, is_mended):
        def model(x):
            for _ in range(11 if is_mended else 1):
                x = x + 1
            return x

        function, x = compiled(engine, model), torch.zeros(FLOATS)
        for _ in range(1 if is_mended else 11):
            x = function(x)  # here
        assert x[0] == 11

    check_trap(profiled, script, "round-trip", "torch.compile")


@pytest.mark.thorough
def test_weights_that_are_checked_and_never_change(profiled):
    def script(engine, is_mended, changes=False):
        model = torch.nn.Embedding(2**16, 64)
        function = compiled(engine, model, frozen=is_mended)
        with torch.no_grad():
            for step in range(66):
                function(torch.tensor([step]))  # here
                if changes and step == 5:
                    model.weight.data[0] = 0

    check_trap(profiled, script, "weight-check", "65 times", "frozen")
    assert profiled(script, False, True).advice == []


@pytest.mark.thorough
def test_training_through_torch_compile_gets_no_advice(profiled):
    def script(engine):
        model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Tanh())
        function, x = compiled(engine, model), torch.randn(256, 128)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(12):
            optimizer.zero_grad()
            loss = function(x).square().mean()  # forward
            loss.backward()  # backward
            optimizer.step()

    profile = profiled(script)
    assert profile.advice == []
    assert by_mark(profile)["backward"].read_bytes == 12 * 4 * 129 * 128


@pytest.mark.thorough
def test_generation_runs_ahead_as_ever_and_gets_no_advice(profiled, engines, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "gains_from_running_ahead", lambda engine: True)
    folder, texts, steps_ahead = decoders.tiny_decoder(tmp_path, "mistral"), [], []
    start = runner.Runner.start

    def counted(*arguments):
        steps_ahead[-1] += arguments[-1] is not None
        return start(*arguments)

    def script(engine):
        steps_ahead.append(0)
        model = TextGenerator.from_pretrained(folder, engine)
        texts.append([model.generate("ab", max_tokens=12).text for _ in range(10)])  # here

    monkeypatch.setattr(runner.Runner, "start", counted)
    script(engines("direct"))
    profile = profiled(script)
    assert texts[0] == texts[1]
    assert steps_ahead[0] == steps_ahead[1] > 0
    assert profile.advice == []
    assert sum(line.device_seconds or 0 for line in profile.lines) > 0
    assert by_mark(profile)["here"].waits >= 10
