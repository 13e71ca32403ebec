"""The expert block, and the forms in which files hold it. `test_families.py` checks the models."""

import gguf
import numpy as np
import pytest

import lapilli as lp
from lapilli import nn
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.stored import StoredTensor
from lapilli.models import TextGenerator, experts
from lapilli.models.expert_tensors import stack_experts
from lapilli.models.loading import open_decoder
from tests.models import converter, decoders

CONFIG = experts.ExpertsConfig(hidden_size=64, intermediate_size=32, num_experts=3, top_k=2)
GATE, UP = np.random.default_rng(0).standard_normal((2, 3, 32, 64), np.float32)
ALTERNATING = np.stack([GATE, UP], 2).reshape(3, 64, 64)
EACH = {
    f"{expert}.{part}_proj.weight": values[expert]
    for part, values in (("gate", GATE), ("up", UP))
    for expert in range(3)
}


def stacked(arrays, **options):
    def stored(name, array):
        return StoredTensor(name, array.dtype.name, array.shape, lambda a, b: array[a:b])

    tensors = [(f"mlp.experts.{name}", stored(name, array)) for name, array in arrays.items()]
    return stack_experts(Checkpoint("the file", tensors), CONFIG, **options)


@pytest.mark.parametrize(
    ("arrays", "interleaved"),
    [
        (EACH, False),
        ({"gate_proj.weight": GATE, "up_proj.weight": UP}, False),
        ({"gate_up_proj": np.concatenate([GATE, UP], 1)}, False),
        ({"gate_up_proj": ALTERNATING.swapaxes(1, 2)}, True),
    ],
    ids=["one for each", "apart", "fused", "interleaved and transposed"],
)
def test_every_form_gives_the_same_stacks_whole_and_in_parts(arrays, interleaved):
    tensors = stacked(arrays, interleaved=interleaved)
    assert len(tensors) == 2
    for part, values in (("gate", GATE), ("up", UP)):
        tensor, rows = tensors[f"mlp.experts.{part}_proj.weight"], values.reshape(96, 64)
        np.testing.assert_array_equal(tensor.read(), rows)
        np.testing.assert_array_equal(tensor.rows(30, 37).read(), rows[30:67])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({name: EACH[name] for name in list(EACH)[1:]}, "the experts 1, 2, but .* 0 to 2"),
        (EACH | {"1.up_proj.weight": UP[1].T}, r"1.up_proj.weight has the shape \[64, 32\]"),
        (EACH | {"up_proj.weight": UP}, "two tensors for mlp.experts.up_proj.weight"),
        ({"up_proj": UP.reshape(6, 16, 64)}, r"\[6, 16, 64\], but the model needs \[3, 32, 64\]"),
        ({"up_proj_blocks": np.zeros((3, 32, 2, 16), np.uint8)}, "no tensor .*up_proj_scales"),
    ],
)
def test_experts_that_do_not_fit_the_config_are_refused(arrays, message):
    with pytest.raises(lp.FormatError, match=f"the file.*{message}"):
        stacked(arrays)


def test_a_token_takes_seven_dispatches_in_a_block_with_its_norm_and_shared_expert(emulated):
    engine = emulated("amd-rdna3")
    config = experts.ExpertsConfig(**vars(CONFIG) | {"shared_intermediate_size": 96})
    norm, block = nn.RMSNorm(64).to(engine), experts.SparseMoeBlock(config).to(engine)
    layer, x = lp.capture(lambda x: block(norm(x), x)), engine.matrix(GATE[0, :1])
    eager = block(norm(x), x).numpy()
    with engine.record("none") as trace:
        np.testing.assert_allclose(layer(x).numpy(), eager, atol=1e-5)
    assert sum(len(op.dispatches) for op in trace.ops) <= 7


def test_quantising_leaves_the_routers_alone_and_the_experts_are_marked(tmp_path):
    source = open_decoder(decoders.tiny_decoder(tmp_path, "granitemoe"), quantize="q4_0")
    types = {name: source.precision.type_of(tensor) for name, tensor in source.tensors.items()}
    stacks, routers = experts.expert_weights(source.decoder), experts.router_weights(source.decoder)
    assert stacks == {name for name in types if ".experts." in name}
    assert [types[name] for name in stacks] == ["q4_0"] * 6
    assert [types[name] for name in routers] == ["float32"] * 2


@pytest.mark.thorough
def test_a_quantised_file_gives_the_logits_of_its_own_weights(one_engine, tmp_path):
    def rounded(metadata, tensors):
        kind = gguf.GGMLQuantizationType.Q8_0
        for name, values in tensors.items():
            if values.ndim > 1 and "gate_inp" not in name:
                tensors[name] = gguf.dequantize(gguf.quantize(values, kind), kind)

    folder = decoders.tiny_decoder(tmp_path / "model", "qwen3_moe", sizes=decoders.DISTINCT_SIZES)
    blocks = converter.convert(folder, tmp_path / "q8_0.gguf", "--outtype", "q8_0")
    floats = decoders.rewritten(
        converter.convert(folder, tmp_path / "f32.gguf"), tmp_path / "rounded.gguf", rounded
    )
    got, wanted = (
        TextGenerator.from_pretrained(path, one_engine, cache_dtype="float32").logits(
            decoders.TOKENS
        )
        for path in (blocks, floats)
    )
    decoders.assert_near(got, wanted)
