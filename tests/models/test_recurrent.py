"""Qwen3.5 and LFM2, beyond what `test_families.py` holds every family to."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import lapilli as lp
from lapilli.models import TextGenerator
from lapilli.models.loading import open_decoder
from tests.models import converter, decoders
from tests.models.decoders import TOKENS, assert_near
from tests.models.references import edit_json
from tests.models.test_adapters import peft_logits, tiny_adapter
from tests.models.test_families import OTHER_TOKENS, assert_greedy, load

Q8_0 = gguf.GGMLQuantizationType.Q8_0
# The converter deals the value heads out in turn: in z's rows, and in out_proj's columns.
TILED = np.arange(2 * 6 * 24).reshape(2, 6, 24).swapaxes(0, 1).ravel()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen3.5")
    return decoders.tiny_decoder(path, "qwen3.5", sizes=decoders.DISTINCT_SIZES)


@pytest.fixture(scope="module")
def converted(folder):
    return converter.convert(folder, folder.parent / "qwen3.5.gguf", pre="qwen35")


@pytest.fixture(scope="module")
def expected_logits(folder):
    model = decoders.reference(folder).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0]


@pytest.mark.thorough
def test_a_chat_under_qwens_template_goes_on_from_its_checkpoints(
    one_engine, folder, expected_logits, tmp_path
):
    """The template drops `<think>` from an earlier answer, so no whole sequence can be reused."""
    template = converter.source("models/templates/Qwen3.5-4B.jinja").read_text()
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    template = template.replace("<|im_start|>", "<s>").replace("<|im_end|>", "</s>")
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    model = TextGenerator.from_pretrained(tmp_path, one_engine)

    def cached_and_ends(*contents):
        roles = ["system", "user", "assistant", "user"]
        chat = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
        prompt, answer = model.request(chat).prompt, model.generate(chat, max_tokens=3, logprobs=0)
        assert_greedy(answer, prompt, 3, expected_logits)
        return answer.cached_tokens, [at + 1 for at, token in enumerate(prompt) if token == 2]

    start = ("You know all volcanoes.", "Name one.")
    assert cached_and_ends(*start)[0] == 0
    cached, ends = cached_and_ends(*start, "Etna.", "Another?")
    assert cached == ends[1]
    cached, ends = cached_and_ends(*start, "Etna.", "How high is it?")
    assert cached == ends[2]


@pytest.mark.thorough
def test_a_step_that_mixes_sequences_and_raises_after_its_work_is_repeated(
    one_engine, folder, expected_logits, monkeypatch
):
    model, shapes = load(folder, one_engine), []
    runner = model.scheduler._runner
    run = runner.run

    def run_and_raise_every_other_time(shape, *arguments, **keywords):
        result = run(shape, *arguments, **keywords)
        shapes.append(shape)
        if len(shapes) % 2:
            raise TimeoutError
        return result

    monkeypatch.setattr(runner, "run", run_and_raise_every_other_time)
    prompts, events = [TOKENS, OTHER_TOKENS + TOKENS[:9]], []
    model.scheduler.submit([model.request(p, max_tokens=4) for p in prompts], events.append)
    while model.scheduler.has_work:
        with pytest.raises(TimeoutError):
            model.scheduler.step()
        model.scheduler.step()
    assert any(shape.decodes and shape.prefills for shape in shapes)
    for index, prompt in enumerate(prompts):
        tokens = [event.token for event in events if event.index == index]
        assert tokens == expected_logits(prompt + tokens)[-5:-1].argmax(-1).tolist()


@pytest.mark.thorough
def test_a_quantised_file_has_its_heads_put_back_and_its_tokenizer(one_engine, folder, tmp_path):
    path = converter.convert(folder, tmp_path / "q8_0.gguf", "--outtype", "q8_0", pre="qwen35")
    reference, tensors = decoders.reference(folder), open_decoder(path).tensors
    assert tensors["layers.0.linear_attn.out_proj.weight"].is_quantized
    for name, weight in reference.model.state_dict().items():
        if tensors[name].is_quantized:
            columns = TILED if "out_proj" in name else slice(None)
            blocks = gguf.quantize(weight[:, columns].contiguous().numpy(), Q8_0)
            weight[:, columns] = torch.from_numpy(gguf.dequantize(blocks, Q8_0))
    model = TextGenerator.from_pretrained(path, one_engine, cache_dtype="float32")
    assert_near(model.logits(TOKENS), reference(torch.tensor([TOKENS])).logits[0].detach().numpy())
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for ours in (model, load(folder, one_engine)):
        for text in decoders.TEXTS:
            assert ours.tokenize(text) == theirs.encode(text)


def adapter_as_gguf(adapter, path):
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 6)
    for key, tensor in load_file(adapter / "adapter_model.safetensors").items():
        *_, layer, _, module, matrix, _ = key.split(".")
        values = tensor.numpy()
        values = values[TILED] if (module, matrix) == ("in_proj_z", "lora_B") else values
        values = values[:, TILED] if (module, matrix) == ("out_proj", "lora_A") else values
        name = {"in_proj_z": "attn_gate", "out_proj": "ssm_out"}[module]
        writer.add_tensor(f"blk.{layer}.{name}.weight.{matrix.lower()}", values.copy())
    decoders.write(writer)
    return path


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_either_form_of_adapter_suits_either_order_of_heads(
    one_engine, folder, converted, tmp_path
):
    adapter = tiny_adapter(folder, tmp_path / "adapter", target_modules=["in_proj_z", "out_proj"])
    expected = peft_logits(decoders.reference(folder), adapter)
    for base in (folder, converted):
        for form in (adapter, adapter_as_gguf(adapter, tmp_path / "adapter.gguf")):
            model = TextGenerator.from_pretrained(base, one_engine, adapter=form)
            assert_near(model.logits(TOKENS), expected)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"linear_num_key_heads": 5}, lp.FormatError, "5 key heads do not divide its 12"),
        ({"linear_key_head_dim": 512}, lp.LimitError, "a key has 512 elements"),
        ({"linear_conv_kernel_dim": 40}, lp.LimitError, "40 taps"),
        ({"layer_types": ["conv"] * 3}, lp.UnsupportedError, "or linear_attention"),
        ({"hidden_act": "gelu"}, lp.UnsupportedError, "the activation 'gelu'"),
    ],
)
def test_a_config_that_cannot_run_is_refused_before_it_loads(
    folder, tmp_path, changes, error, words
):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    with pytest.raises(error, match=words):
        open_decoder(tmp_path)


@pytest.mark.thorough
def test_lfm2_with_biases_and_the_keys_of_its_first_release(one_engine, tmp_path):
    folder = decoders.tiny_decoder(tmp_path, "lfm2", sizes=decoders.DISTINCT_SIZES, conv_bias=True)
    config = json.loads((folder / "config.json").read_text())
    for key in ("layer_types", "rope_parameters", "tie_word_embeddings"):
        del config[key]
    config |= {"block_ff_dim": config.pop("intermediate_size"), "tie_embedding": True}
    (folder / "config.json").write_text(json.dumps(config))
    assert_near(load(folder, one_engine).logits(TOKENS), decoders.logits(folder, TOKENS))
