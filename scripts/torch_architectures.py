"""Common architectures, small and random, through `torch.compile(backend="lapilli")`.

    python -m scripts.torch_architectures [NAME...]

Each gives eager PyTorch's output in inference, and its loss and gradients in one training step.
timm's models are left out unless timm is installed.
"""

import argparse
import copy
import importlib.util
import sys
import traceback
from functools import partial

import torch
import transformers
from torch import nn

import lapilli as lp

TOLERANCE = 1e-3  # of the largest value of an output, or of all the gradients
TEXT = {"vocab_size": 99, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
ENCODER |= {"num_attention_heads": 2}
DECODER = TEXT | ENCODER | {"num_key_value_heads": 1, "head_dim": 16}
SEQ2SEQ = TEXT | {"d_model": 32, "decoder_start_token_id": 0}
for _side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 48}


def _tokens():
    ids = torch.randint(3, 99, (2, 12))
    mask = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def _pixels():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([1, 0])}


def _transformers(task, kind, inputs, **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    for name, value in config.to_dict().items():
        if isinstance(value, float) and ("drop" in name or name == "mask_time_prob"):
            setattr(config, name, 0.0)
    return getattr(transformers, f"AutoModel{task}").from_config(config), inputs()


_causal = partial(_transformers, "ForCausalLM", inputs=_tokens)
_masked = partial(_transformers, "ForMaskedLM", inputs=_tokens, **TEXT, **ENCODER)
_seq2seq = partial(_transformers, "ForSeq2SeqLM", inputs=_tokens)
_images = partial(_transformers, "ForImageClassification", inputs=_pixels)


def _clip():
    tokens = {name: ids for name, ids in _tokens().items() if name != "labels"}
    inputs = tokens | {"pixel_values": torch.randn(2, 3, 32, 32), "return_loss": True}
    vision = ENCODER | {"image_size": 32, "patch_size": 8}
    return _transformers("", "clip", inputs.copy, text_config=TEXT | ENCODER, vision_config=vision)


def _wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    inputs = {"input_values": torch.randn(2, 160), "labels": torch.tensor([1, 0])}
    settings = ENCODER | convolutions | positions
    return _transformers("ForAudioClassification", "wav2vec2", inputs.copy, **settings)


def _whisper():
    inputs = {"input_features": torch.randn(2, 8, 24), "labels": _tokens()["labels"]}
    settings = SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 12}
    return _transformers("ForSpeechSeq2Seq", "whisper", inputs.copy, **settings)


def _timm(name, **settings):
    import timm

    return timm.create_model(name, num_classes=5, **settings), {"x": torch.randn(4, 3, 64, 64)}


def _diffusers(name, inputs, **settings):
    import diffusers

    model = getattr(diffusers, name)(**settings)
    if name == "DiTTransformer2DModel":  # it drops class labels at random
        for block in model.transformer_blocks:
            block.norm1.emb.class_embedder.dropout_prob = 0
    shapes = {key: shape for key, shape in inputs.items() if isinstance(shape, tuple)}
    return model, inputs | {key: torch.randn(shape) for key, shape in shapes.items()}


_STEPS = torch.tensor([500, 20])
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "in_channels": 4}
MODELS = {
    "t5": partial(
        _seq2seq,
        "t5",
        **TEXT,
        d_model=32,
        d_ff=48,
        d_kv=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "bart": partial(_seq2seq, "bart", **SEQ2SEQ),
    "gpt2": partial(_causal, "gpt2", **TEXT, n_embd=32, n_layer=1, n_head=2),
    "llama": partial(_causal, "llama", **DECODER),
    "gemma3": partial(_causal, "gemma3_text", **DECODER, sliding_window=4),
    "mixtral": partial(_causal, "mixtral", **DECODER, num_local_experts=4),
    "bloom": partial(_causal, "bloom", **TEXT, hidden_size=32, n_layer=1, n_head=2),
    "mamba": partial(_causal, "mamba", **TEXT, hidden_size=32, num_hidden_layers=1, state_size=4),
    "roberta": partial(_masked, "roberta"),
    "mpnet": partial(_masked, "mpnet"),
    "deberta": partial(
        _masked,
        "deberta-v2",
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
    ),
    "modernbert": partial(_masked, "modernbert"),
    "clip": _clip,
    "wav2vec2": _wav2vec2,
    "whisper": _whisper,
    "swin": partial(
        _images, "swin", image_size=32, embed_dim=16, depths=[2], num_heads=[2], window_size=4
    ),
    "dinov2": partial(_images, "dinov2", **ENCODER, image_size=48, patch_size=8),
    "convnext": partial(_images, "convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "vae": partial(
        _diffusers,
        "AutoencoderKL",
        {"sample": (2, 3, 8, 8)},
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
    ),
    "dit": partial(
        _diffusers,
        "DiTTransformer2DModel",
        {"hidden_states": (2, 4, 8, 8), "timestep": _STEPS, "class_labels": _STEPS},
        **_HEADS,
        sample_size=8,
    ),
    "flux": partial(
        _diffusers,
        "FluxTransformer2DModel",
        {
            "hidden_states": (2, 9, 4),
            "encoder_hidden_states": (2, 3, 8),
            "pooled_projections": (2, 8),
            "timestep": _STEPS / 1000,
            "img_ids": (9, 3),
            "txt_ids": (3, 3),
        },
        **_HEADS,
        num_single_layers=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    ),
}
if importlib.util.find_spec("timm"):
    MODELS |= {
        "timm-efficientnet": partial(_timm, "test_efficientnet"),
        "timm-nfnet": partial(_timm, "test_nfnet"),
        "timm-byobnet": partial(_timm, "test_byobnet"),
        "timm-vit": partial(_timm, "test_vit", img_size=64),
        "timm-eva": partial(_timm, "eva02_tiny_patch14_224", img_size=64, depth=1, embed_dim=48),
    }


def _output(result):
    if isinstance(result, torch.Tensor):
        return result
    return next(value for name, value in result.items() if name != "loss")


def _step(model, run, inputs):
    """Give the loss, and all the gradients as one vector."""
    model.train()
    result = run(**inputs)
    loss = getattr(result, "loss", None)
    loss = _output(result).square().mean() if loss is None else loss
    loss.backward()
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return loss.detach(), torch.cat([grad.flatten() for grad in grads])


def _error(found, expected):
    return float((found - expected).abs().max() / expected.abs().max())


def compare(name, engine):
    """Give the errors of the output, the loss and the gradients, and the count of device ops."""
    torch.manual_seed(0)
    torch.compiler.reset()
    ours, inputs = MODELS[name]()
    for module in ours.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    theirs = copy.deepcopy(ours)
    compiled = torch.compile(ours, backend="lapilli", options={"engine": engine})
    with engine.record(values="none") as trace:
        with torch.no_grad():
            ours.eval(), theirs.eval()
            found, expected = [_output(compiled(**inputs))], [_output(theirs(**inputs))]
        found += _step(ours, compiled, inputs)
        expected += _step(theirs, theirs, inputs)
    return list(map(_error, found, expected)), len(trace.ops)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    engine, failed = lp.Engine(binding="direct"), False
    for name in parser.parse_args().names or MODELS:
        try:
            errors, count = compare(name, engine)
        except Exception:
            print(f"{name}: {traceback.format_exc(-3)}", flush=True)
            failed = True
            continue
        print(
            "{}: output {:.1e}, loss {:.1e}, gradients {:.1e}, {} ops".format(name, *errors, count),
            flush=True,
        )
        failed |= not (count and all(error <= TOLERANCE for error in errors))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
