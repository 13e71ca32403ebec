"""Tiny models with each kind of layer that ONNX Runtime's quantiser takes, and calls of it."""

import contextlib
import io
import logging
import warnings

import numpy as np
import onnx
from onnx import helper
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.quantization.execution_providers import qnn
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

from tests.onnx.models import normal, parse

IMAGE = (2, 8, 6, 6)


def _model(inputs, outputs, nodes, feed, opset=21, **weights):
    """Return a model and its feed. The quantiser takes only the nodes that have names."""
    declared = ", ".join(f"float {name}" for name in outputs.split())
    model = parse(f"({inputs}) => ({declared}) {{ {nodes} }}", opset, **weights)
    model.opset_import[1].CopyFrom(helper.make_opsetid("com.microsoft", 1))
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model, feed


def residual():
    return _model(
        "float[2, 8, 6, 6] x",
        "logits",
        """a = Conv<pads = [1, 1, 1, 1]>(x, w, b) r = Relu(a)
        c = Conv<pads = [1, 1, 1, 1], group = 8>(r, depthwise) joined = Add(c, x) s = Relu(joined)
        means = GlobalAveragePool(s) flat = Flatten(means)
        logits = Gemm<transB = 1>(flat, head, b)""",
        {"x": normal(*IMAGE)},
        w=normal(8, 8, 3, 3) / 8,
        b=normal(8),
        depthwise=normal(8, 1, 3, 3) / 3,
        head=normal(8, 8),
    )


def layers():
    """Each layer is a branch of its own, so that one rounding cannot change many results."""
    branches = {
        "product": "Mul(x, z)",
        "shifted": "Add(x, shift)",
        "leaky": "LeakyRelu<alpha = 0.2>(x)",
        "gate": "Sigmoid(x)",
        "shares": "Softmax<axis = 1>(x)",
        "joined": "Concat<axis = 1>(x, z)",
        "picked": "Where(mask, x, z)",
        "mean": "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(x)",
        "most": "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)",
        "framed": "Pad(x, pads, low)",
        "larger": 'Resize<mode = "linear">(x, , twice)',
        "moved": "Transpose<perm = [0, 2, 3, 1]>(x)",
    }
    return _model(
        "float[2, 8, 6, 6] x, float[2, 8, 6, 6] z, bool[2, 8, 6, 6] mask",
        " ".join(branches),
        " ".join(f"{name} = {node}" for name, node in branches.items()),
        {
            "x": normal(*IMAGE),
            "z": normal(*IMAGE)[::-1] * 3 + 1,
            "mask": normal(*IMAGE).T.reshape(IMAGE) > 0,
        },
        shift=normal(8, 1, 1),
        pads=np.int64([0, 0, 1, 1] * 2),
        low=np.float32(-0.5),
        twice=np.float32([1, 1, 2, 2]),
    )


def other_layers():
    branches = {
        "clipped": "Clip(gate, low, high)",
        "left, right": "Split<axis = 1, num_outputs = 2>(gate)",
        "flat": "Reshape(gate, shape)",
        "deeper": "Unsqueeze(gate, one)",
        "part": "Slice(gate, one, three, one)",
        "nearest": "Resize(gate, , odd)",
        "linear": 'Resize<mode = "linear">(gate, , odd)',
        "mirrored": 'Pad<mode = "reflect">(gate, pads)',
        "chosen": "GatherElements<axis = 1>(gate, places)",
        "up": "ConvTranspose<strides = [2, 2]>(x, w, b)",
        "ceiled": "AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, "
        "count_include_pad = 1>(x)",
        "instance": "InstanceNormalization(x, b, b)",
        "batch": "BatchNormalization(x, b, b, b, variance)",
        "layer": "LayerNormalization(x, gain, gain)",
        "running": "CumSum(x, axis)",
        "scores": "MatMul(x, gate)",
    }
    nodes = " ".join(f"{name} = {node}" for name, node in branches.items())
    return _model(
        "float[2, 8, 6, 6] x",
        " ".join(branches).replace(",", "") + " top best",
        f"""gate = LeakyRelu(x) {nodes} top, order = TopK(gate, three)
        index = ArgMax(gate) best = Cast<to = 1>(index)""",
        {"x": normal(*IMAGE)},
        low=np.float32(0),
        high=np.float32(1.5),
        shape=np.int64([2, -1]),
        one=np.int64([1]),
        three=np.int64([3]),
        axis=np.int64(3),
        odd=np.float32([1, 1, 1.7, 0.7]),
        pads=np.int64([0, 0, 1, 1] * 2),
        places=np.ones(IMAGE, np.int64),
        w=normal(8, 8, 2, 2),
        b=normal(8),
        variance=np.abs(normal(8)),
        gain=normal(6),
    )


def dense(depth=120):
    return _model(
        f"float[3, {depth}] x, int64[2, 3] ids",
        "y scaled rows",
        """y = MatMul(x, w) scaled = Gemm<alpha = 0.5, transB = 1>(x, v, b)
        rows = Gather(table, ids)""",
        {"x": normal(3, depth), "ids": np.int64([[0, 20, -1], [5, 5, 1]])},
        w=normal(depth, 24),
        v=normal(24, depth),
        b=normal(24),
        table=normal(21, depth),
    )


def half_dense():
    model, feed = dense()
    return convert_float_to_float16(model), feed | {"x": feed["x"].astype(np.float16)}


def odd_shapes(opset=21):
    """This has other axes and ranks than the usual ones, and a weight inside a branch."""
    return _model(
        "float[2, 6, 40] x, int64[2] ids, bool chosen",
        "shares batched columns slices turned y",
        """shares = Softmax<axis = 1>(x) batched = MatMul(x, stacked)
        columns = Gather<axis = 1>(table, ids) slices = Gather<axis = 1>(cube, ids)
        flat = Flatten<axis = 2>(x) turned = Gemm<transA = 1, beta = 0.5>(flat, v, b)
        y = If(chosen) <then_branch = a () => (float[2, 6, 40] t) { [inner] t = MatMul(x, w) },
                        else_branch = b () => (float[2, 6, 40] e) { e = Neg(x) }>""",
        {"x": normal(2, 6, 40) ** 3, "ids": np.int64([-1, 3]), "chosen": np.array(True)},
        opset,
        stacked=normal(1, 40, 32),
        table=normal(40, 50),
        cube=normal(20, 8, 33),
        v=normal(12, 100),
        b=normal(100),
        w=normal(40, 40),
    )


def recurrent():
    return _model(
        "float[4, 3, 40] x, int32[3] lengths",
        "y last cell",
        """y, last, cell = LSTM<hidden_size = 8, direction = "bidirectional">
            (x, w, r, b, lengths, h)""",
        {"x": normal(4, 3, 40), "lengths": np.int32([3, 1, 2])},
        w=normal(2, 32, 40) / 6,
        r=normal(2, 32, 8) / 3,
        b=normal(2, 64),
        h=normal(2, 3, 8),
    )


def encoder():
    """These are the operators that ONNX Runtime's optimiser makes of BERT."""
    ids = np.int32([[3, 39, 0], [7, 7, 1]])
    return _model(
        "int32[2, 3] ids, int32[2, 3] segments, int32[2, 3] mask, float[2, 3, 32] x",
        "embedded attended",
        """embedded, lengths = com.microsoft.EmbedLayerNormalization
            (ids, segments, words, places, kinds, gain, shift, mask)
        attended = com.microsoft.Attention<num_heads = 2>(x, w, b, lengths)""",
        {"ids": ids, "segments": ids % 2, "mask": np.int32(ids > 0), "x": normal(2, 3, 32)},
        words=normal(40, 32),
        places=normal(8, 32),
        kinds=normal(2, 32),
        gain=normal(32),
        shift=normal(32)[::-1],
        w=normal(32, 96) / 6,
        b=normal(96),
    )


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self._feeds = iter([feed])

    def get_next(self):
        return next(self._feeds, None)


def _type(name):
    return quantization.QuantType[f"Q{name}"]


def static(form, activations, weights, **options):
    """Options in capitals are the quantiser's `extra_options`."""
    extra = {name: options.pop(name) for name in list(options) if name[0].isupper()}
    if "FLOAT8" in weights:
        options["calibrate_method"] = quantization.CalibrationMethod.Distribution

    def convert(source, target, feed):
        quantization.quantize_static(
            source,
            target,
            _Calibration(feed),
            quantization.QuantFormat[form],
            activation_type=_type(activations),
            weight_type=_type(weights),
            extra_options=extra,
            **options,
        )

    return convert


def dynamic(weights, **options):
    extra = {name: options.pop(name) for name in list(options) if name[0].isupper()}
    extra["DefaultTensorType"] = onnx.TensorProto.FLOAT
    return lambda source, target, feed: quantization.quantize_dynamic(
        source, target, weight_type=_type(weights), extra_options=extra, **options
    )


def n_bits(algorithm="Default", form="QOperator", external=False, **options):
    def convert(source, target, feed):
        own = {"calibration_data_reader": _Calibration(feed)} if algorithm == "GPTQ" else {}
        config = getattr(nbits, f"{algorithm}WeightOnlyQuantConfig")(
            quant_format=quantization.QuantFormat[form], **own, **options
        )
        quantizer = nbits.MatMulNBitsQuantizer(
            str(source), options.get("bits", 4), block_size=32, algo_config=config
        )
        quantizer.process()
        quantizer.model.save_model_to_file(str(target), external)

    return convert


def bnb4(quant_type, block_size):
    def convert(source, target, feed):
        quantizer = MatMulBnb4Quantizer(onnx.load(source), quant_type, block_size)
        quantizer.process()
        quantizer.model.save_model_to_file(str(target))

    return convert


def mixed_widths(source, target, feed):
    """QNN's settings, with the activation `r` in 16 bits among others of 8."""
    overrides = {"r": [{"quant_type": _type("UInt16")}]}
    config = qnn.get_qnn_qdq_config(source, _Calibration(feed), init_overrides=overrides)
    quantization.quantize(source, target, config)


def preprocessed(convert):
    def both(source, target, feed):
        quantization.quant_pre_process(source, source.with_stem("prepared"))
        convert(source.with_stem("prepared"), target, feed)

    return both


def quantized(model, feed, convert, folder):
    """Return the path of the quantised model."""
    onnx.save(model, folder / "float.onnx")
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            convert(folder / "float.onnx", folder / "quantized.onnx", feed)
    finally:
        logging.disable(logging.NOTSET)
    return folder / "quantized.onnx"
