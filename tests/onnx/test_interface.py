"""Programs written for ONNX Runtime, with only their import changed."""

import numpy as np
import onnx
import onnxruntime
import pytest

import lapilli as lp
import lapilli.onnx as ort
from tests.onnx.models import compare, normal, parse

COUNTER = (
    "(float[N] x, int64[N] ids) => (float[N] y, int64[N] next) { y = Neg(x) next = Add(ids, ids) }"
)
FEED = {"x": np.float32([1, 2]), "ids": np.int64([3, 4])}


@pytest.mark.parametrize("library", [onnxruntime, ort])
def test_the_usual_calls(library):
    options, model = library.SessionOptions(), parse(COUNTER)
    model.metadata_props.add(key="voice", value="calm")
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode, options.intra_op_num_threads = library.ExecutionMode.ORT_SEQUENTIAL, 1
    assert "CPUExecutionProvider" in library.get_available_providers()
    session = library.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], [{}]
    )
    assert set(session.get_providers()) <= set(library.get_available_providers())
    meta = session.get_modelmeta()
    assert (meta.graph_name, meta.custom_metadata_map) == ("graph", {"voice": "calm"})
    assert session.run(["next"], FEED, library.RunOptions())[0].tolist() == [6, 8]

    binding, target = (
        session.io_binding(),
        library.OrtValue.ortvalue_from_shape_and_type([2], np.int64),
    )
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_ortvalue_input("ids", library.OrtValue.ortvalue_from_numpy(FEED["ids"]))
    binding.bind_output("y")
    binding.bind_ortvalue_output("next", target)
    session.run_with_iobinding(binding)
    assert [a.tolist() for a in binding.copy_outputs_to_cpu()] == [[-1, -2], [6, 8]]
    assert (target.numpy().tolist(), target.data_type()) == ([6, 8], "tensor(int64)")


def test_values_stay_on_the_device_between_runs(one_engine, monkeypatch):
    model = parse(COUNTER.replace("Add", "Max"))
    session = ort.InferenceSession(
        model, engine=one_engine, providers=[("CUDAExecutionProvider", {})]
    )
    state = [one_engine.matrix(array) for array in FEED.values()]
    with monkeypatch.context() as patch:
        patch.setattr(one_engine._runtime, "download", None)
        for _ in range(3):
            state = session.run_with_ort_values(None, dict(zip(FEED, state, strict=True)))
    assert [isinstance(each.value, lp.Matrix) for each in state] == [True, True]
    assert (state[0].numpy().tolist(), state[1].numpy().dtype) == ([-1, -2], np.int64)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"providers": "CPUExecutionProvider"}, lp.DTypeError, "list"),
        ({"providers": ["cpu"]}, lp.ArgumentError, "no provider"),
        ({"providers": [("LapilliExecutionProvider", {"arena": 1})]}, lp.ArgumentError, "arena"),
        ({"sess_options": 3}, lp.DTypeError, "SessionOptions"),
        ({"dtype": "int32"}, lp.DTypeError, "floating"),
    ],
)
def test_a_wrong_option_is_named(keywords, error, words):
    with pytest.raises(error, match=words):
        ort.InferenceSession(parse(COUNTER), **keywords)


def test_an_input_with_a_default_can_be_fed(one_engine):
    model = parse(
        "(float[2] x, float gain) => (float[2] y) { y = Mul(x, gain) }", gain=np.float32(1)
    )
    x = {"x": np.float32([1, 2])}
    compare(one_engine, model, x, x | {"gain": np.array(3, np.float32)}, x)
    session = ort.InferenceSession(model, engine=one_engine)
    assert [a.name for a in session.get_inputs() + session.get_overridable_initializers()] == [
        "x",
        "gain",
    ]


def test_an_output_with_no_declared_shape_has_the_inferred_one(one_engine):
    model = parse("(float[N, 3] x) => (float y) { y = Transpose(x) }")
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, None))
    assert ort.InferenceSession(model, engine=one_engine).get_outputs()[0].shape == [3, "N"]


def test_float16_halves_the_weights(binding):
    model = parse("(float[N, 256] x) => (float[N, 256] y) { y = MatMul(x, w) }", w=normal(256, 256))
    with lp.Engine(binding=binding) as engine:
        session = ort.InferenceSession(model, engine=engine, dtype="float16")
        assert engine.memory().live_bytes == 256 * 256 * 2
        (y,) = session.run(None, {"x": normal(2, 256)})
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, normal(2, 256) @ normal(256, 256), atol=0.05)


def test_options_that_could_hide_weights_are_refused(one_engine):
    with pytest.raises(lp.DTypeError, match=r"not onnxruntime\.SessionOptions"):
        ort.InferenceSession(parse(COUNTER), onnxruntime.SessionOptions())
    with pytest.raises(lp.DTypeError, match="engine="):
        ort.InferenceSession(parse(COUNTER), one_engine)
    with pytest.raises(lp.UnsupportedError, match="weights"):
        ort.SessionOptions().add_initializer("w", None)
    session = ort.InferenceSession(parse(COUNTER), engine=one_engine)
    with pytest.raises(lp.DTypeError, match=r"not onnxruntime\.RunOptions"):
        session.run(None, FEED, onnxruntime.RunOptions())


def test_a_bound_output_of_another_type_is_refused_before_any_is_written(one_engine):
    session = ort.InferenceSession(parse(COUNTER), engine=one_engine)
    binding, first = session.io_binding(), one_engine.zeros(2)
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("y", first)
    binding.bind_ortvalue_output("next", ort.OrtValue.ortvalue_from_numpy(np.zeros(2, np.int8)))
    with pytest.raises(lp.DTypeError, match=r"'next' is a tensor\(int64\).*tensor\(int8\)"):
        session.run_with_iobinding(binding)
    assert first.numpy().tolist() == [0, 0]
    binding.bind_ortvalue_output("next", one_engine.zeros(2, "int32"))
    session.run_with_iobinding(binding)
    assert [a.tolist() for a in binding.copy_outputs_to_cpu()] == [[-1, -2], [6, 8]]


def test_outputs_share_no_memory_with_inputs_or_each_other(one_engine):
    model = parse("""(float[2] x) => (float[2] same, float[2] y, float[2] twin) {
        same = Identity(x) y = Neg(x) twin = Identity(y) }""")
    x = one_engine.matrix(FEED["x"])
    session = ort.InferenceSession(model, engine=one_engine)
    same, y, twin = (each.value for each in session.run_with_ort_values(None, {"x": x}))
    same[...], y[...] = 0, 0
    assert (x.numpy().tolist(), twin.numpy().tolist()) == ([1, 2], [-1, -2])


def test_feeding_a_default_uses_the_model_as_it_was_loaded(one_engine, tmp_path, monkeypatch):
    graph = "(float[2] x, float gain) => (float[2] y) { p = Mul(x, gain) y = Add(p, w) }"
    model = parse(graph, gain=np.float32(1), w=np.float32([10, 20]))
    feed = {"x": FEED["x"], "gain": np.array(2, np.float32)}
    session = ort.InferenceSession(model, engine=one_engine)
    model.graph.node[1].op_type = "Sub"
    assert session.run(None, feed)[0].tolist() == [12, 24]

    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    first, second = (ort.InferenceSession("m.onnx", engine=one_engine) for _ in range(2))
    monkeypatch.chdir(tmp_path.parent)
    assert first.run(None, feed)[0].tolist() == [-8, -16]
    (tmp_path / "m.data").write_bytes(bytes(99))
    with pytest.raises(lp.FormatError, match="has changed"):
        second.run(None, feed)
