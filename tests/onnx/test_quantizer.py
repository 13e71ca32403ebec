"""What ONNX Runtime's quantiser writes, against ONNX Runtime."""

import functools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import lapilli as lp
from lapilli.onnx import InferenceSession
from lapilli.onnx.reader import ModelFile
from lapilli.onnx.session import load
from tests.onnx import quantized as q
from tests.onnx.models import compare, contracts, normal, of_node, parse, run

FLOAT8 = "FLOAT8E4M3FN"
TABLES = {"op_types_to_quantize": ("MatMul", "Gather")}
DOWN_COLUMNS = {**TABLES, "quant_axes": (("MatMul", 0), ("Gather", 0))}
# Without VNNI, some of ONNX Runtime's products of uint8 and int8 saturate on weights of 8 bits.
SEVEN_BITS = {"per_channel": True, "reduce_range": True}

OPERATORS = {
    "u8s8": q.static("QOperator", "UInt8", "Int8", **SEVEN_BITS),
    "u8u8": q.static("QOperator", "UInt8", "UInt8"),
    "s8s8": q.static("QOperator", "Int8", "Int8", ForceQuantizeNoInputCheck=True),
    "dynamic s8": q.dynamic("Int8", **SEVEN_BITS),
    "dynamic u8": q.dynamic("UInt8", MatMulConstBOnly=False, EnableSubgraph=True),
}
QDQ = {
    "qdq 8": q.static("QDQ", "Int8", "Int8", per_channel=True),
    "qdq 16": q.static("QDQ", "UInt16", "Int16"),
    "qdq 4": q.static("QDQ", "UInt4", "UInt4", use_external_data_format=True),
    "qdq contrib": q.static("QDQ", "Int16", "Int4", UseQDQContribOps=True, per_channel=True),
    "qdq pairs": q.static("QDQ", "UInt8", "UInt8", AddQDQPairToWeight=True, DedicatedQDQPair=True),
    "qdq kept": q.static(
        "QDQ", "Int8", "Int8", QuantizeBias=False, QDQKeepRemovableActivations=True
    ),
}
WEIGHTS_ONLY = {
    "4 bits": q.n_bits(block_size=16, **TABLES),
    "4 bits symmetric": q.n_bits(block_size=32, is_symmetric=True, **DOWN_COLUMNS),
    "2 bits": q.n_bits(bits=2, block_size=32),
    "8 bits": q.n_bits(bits=8),
    "qdq blocks": q.n_bits(form="QDQ", block_size=32, external=True),
    "qdq channels": q.n_bits(form="QDQ", channel_wised_quantize=True, is_symmetric=True),
    "hqq": q.n_bits("HQQ", block_size=32),
    "fp4": q.bnb4(0, 16),
    "nf4": q.bnb4(1, 64),
}
OTHERS = {
    "rtn": q.n_bits("RTN"),
    "k-quant": q.n_bits("KQuant"),
    "gptq": q.n_bits("GPTQ", block_size=32, actorder=True),
    "qdq float8": q.static("QDQ", FLOAT8, FLOAT8),
    "qdq static blocks": q.static("QDQ", "UInt8", "Int4", BlockSize=16, QuantizeBias=False),
    "qdq small blocks": q.static("QDQ", "Int8", "Int8", BlockSize=8, QuantizeBias=False),
    "qdq mixed": q.mixed_widths,
    "preprocessed": q.preprocessed(OPERATORS["u8u8"]),
}
CONVERSIONS = OPERATORS | QDQ | WEIGHTS_ONLY | OTHERS

# Between them these hold every operator that the quantiser writes, as the second part says.
EACH_OPERATOR = {
    ("residual", "u8s8"): "QLinearConv QLinearAdd QLinearGlobalAveragePool QGemm",
    ("layers", "s8s8"): "QLinearMul QLinearLeakyRelu QLinearSigmoid QLinearSoftmax QLinearConcat "
    "QLinearWhere QLinearAveragePool",
    ("dense", "u8s8"): "QLinearMatMul QGemm",
    ("dense", "dynamic s8"): "DynamicQuantizeLinear MatMulInteger",
    ("residual", "dynamic s8"): "ConvInteger",
    ("recurrent", "dynamic s8"): "DynamicQuantizeLSTM",
    ("encoder", "dynamic s8"): "QEmbedLayerNormalization QAttention",
    ("dense", "qdq 4"): "QuantizeLinear DequantizeLinear",
    ("dense", "qdq float8"): "QuantizeLinear DequantizeLinear",
    ("dense", "qdq blocks"): "DequantizeLinear",
    ("dense", "4 bits"): "MatMulNBits GatherBlockQuantized",
    ("dense", "nf4"): "MatMulBnb4",
}
SWEEP = [
    *((m, c) for m in ("residual", "layers", "other_layers", "dense") for c in [*OPERATORS, *QDQ]),
    *((m, c) for m in ("dense", "odd_shapes") for c in WEIGHTS_ONLY),
    *(("odd_shapes", c) for c in ("u8u8", "dynamic u8", "qdq 8")),
    *(("dense", c) for c in ("rtn", "k-quant", "gptq", "qdq static blocks", "qdq small blocks")),
    *(("residual", c) for c in ("qdq float8", "qdq mixed", "preprocessed")),
    *(("half_dense", c) for c in ("4 bits", "qdq blocks", "nf4", "qdq 8")),
    *((m, "dynamic u8") for m in ("recurrent", "encoder")),
]


def onnx_runtime(path, conversion):
    """Open a model in ONNX Runtime, with settings under which it computes just what is written."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    if conversion.startswith(("qdq", "s8s8")):
        # The optimiser would fuse QDQ into operators that round differently.
        options.graph_optimization_level = levels.ORT_DISABLE_ALL
    else:
        # This pass of it keeps products of uint8 and int8 exact. It breaks int8 activations.
        options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads = 1  # each thread would quantise its own rows of an LSTM's state
    return onnxruntime.InferenceSession(path, options)


def step_of(output, graph):
    """Return the scale of an output that is a quantised activation, and else 0."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    maker = next(node for node in graph.node if output.name in node.output)
    if maker.op_type != "DequantizeLinear":
        return 0
    return float(onnx.numpy_helper.to_array(constants[maker.input[1]]).max())


def check(engine, folder, name, conversion):
    """Values must agree, except that a few on the border between two steps may take the other."""
    model, feed = getattr(q, name)()
    path = q.quantized(model, feed, CONVERSIONS[conversion], folder)
    graph = onnx.load(path).graph
    ours = InferenceSession(path, engine=engine).run(None, feed)
    theirs = onnx_runtime(path, conversion).run(None, feed)
    for output, found, wanted in zip(graph.output, ours, theirs, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        rounding = (2e-3 if wanted.dtype == np.float16 else 1e-5) * float(np.abs(wanted).max())
        error = np.abs(found.astype(float) - wanted)
        assert error.max() <= rounding + step_of(output, graph), output.name
        assert (error > rounding).mean() <= 0.05, output.name
    return {node.op_type for node in graph.node}


@pytest.mark.parametrize(("name", "conversion"), EACH_OPERATOR)
def test_each_operator_gives_onnx_runtimes_values(one_engine, tmp_path, name, conversion):
    written = check(one_engine, tmp_path, name, conversion)
    assert written >= set(EACH_OPERATOR[name, conversion].split())


@pytest.mark.turns(16)
@pytest.mark.parametrize(("name", "conversion"), [c for c in SWEEP if c not in EACH_OPERATOR])
def test_each_option_gives_onnx_runtimes_values(one_engine, tmp_path, name, conversion):
    check(one_engine, tmp_path, name, conversion)


@pytest.mark.parametrize("conversion", ["4 bits symmetric", "qdq blocks", "nf4"])
def test_4_bit_weights_stay_packed(binding, tmp_path, conversion):
    model = parse(
        "(float[1, 512] x) => (float[1, 512] y) { [product] y = MatMul(x, w) }", w=normal(512, 512)
    )
    path = q.quantized(model, {}, CONVERSIONS[conversion], tmp_path)
    with lp.Engine(binding=binding) as engine:
        session = InferenceSession(path, engine=engine)
        assert 4 < 8 * session.engine.memory().live_bytes / 512**2 < 6.1


def test_products_read_a_dequantised_weight_in_place_and_share_it(one_engine):
    quants = np.clip(normal(120, 24) * 3, -8, 7).astype(ml_dtypes.int4)
    model = parse(
        """(float[3, 120] x, float[3, 120] z) => (float[3, 24] y, float[3, 24] other) {
            w = DequantizeLinear(quants, scale) y = MatMul(x, w) other = MatMul(z, w) }""",
        quants=quants,
        scale=np.float32(0.1),
    )
    first, second = load(ModelFile(model))[0].nodes
    assert first.attributes["packed"] is second.attributes["packed"]
    x = normal(3, 120)
    with one_engine.record() as trace:
        y, other = InferenceSession(model, engine=one_engine).run(None, {"x": x, "z": -x})
    np.testing.assert_allclose([y, -other], [x @ quants.astype(float) * 0.1] * 2, atol=1e-5)
    assert "dequantize" not in contracts(trace)


@pytest.mark.parametrize("saturate", [1, 0])
def test_every_float8_and_every_tie_rounds_as_in_onnx_runtime(one_engine, saturate):
    levels = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (levels[1:] + levels[:-1]) / 2
    near = [np.nextafter(x, np.float32(end)) for x in (levels[1:], ties) for end in (0, 999)]
    x = np.concatenate([levels, ties, *near, np.float32([464, 500, np.inf, np.nan])])
    model = parse(
        f"""(float[N] x) => (float[N] y) {{ q = QuantizeLinear<saturate = {saturate}>(x, one, zero)
            y = DequantizeLinear(q, one, zero) }}""",
        one=np.float32(1),
        zero=np.zeros((), ml_dtypes.float8_e4m3fn),
    )
    feed = {"x": np.concatenate([x, -x])}
    (wanted,) = onnx_runtime(model.SerializeToString(), "qdq").run(None, feed)
    np.testing.assert_array_equal(run(one_engine, model, **feed), wanted)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_table_whose_weights_are_packed_into_bytes(one_engine, bits):
    draw = functools.partial(np.random.default_rng(0).integers, 0, 256, dtype=np.uint8)
    inputs = [np.int64([1, -2]), draw((70, 6 * bits)), normal(70, 3), draw((70, -(-3 * bits // 8)))]
    model, feed = of_node("com.microsoft.GatherBlockQuantized", inputs, bits=bits, block_size=16)
    model.graph.node[0].input[:2] = ["x1", "x0"]
    compare(one_engine, model, feed, share=0)


def test_16_bit_storage_leaves_scales_alone(one_engine):
    scales = np.abs(normal(40, 40)) * np.float32(1e-9)
    model = parse(
        """(int8[40, 80] x) => (float[40, 80] y) {
            y = DequantizeLinear<block_size = 2>(x, scales) }""",
        scales=scales,
    )
    session = InferenceSession(model, engine=one_engine, dtype="float16")
    (y,) = session.run(None, {"x": np.ones((40, 80), np.int8)})
    assert np.array_equal(y, scales.repeat(2, 1))


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        ("(int4[2] x) => (float[2] y) { y = DequantizeLinear(x, one) }", "int4.*an input"),
        ("(float[2] x) => (float[2] y) { q = Cast<to = 22>(x) y = Cast<to = 1>(q) }", "Cast.*int4"),
    ],
)
def test_4_bit_integers_are_refused_outside_quantisation(one_engine, graph, words):
    with pytest.raises(lp.UnsupportedError, match=words):
        InferenceSession(parse(graph, one=np.float32(1)), engine=one_engine)
