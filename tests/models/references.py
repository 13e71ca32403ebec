"""Small random checkpoints, and what PyTorch and transformers make of any checkpoint."""

import json
import re
import string

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*SPECIAL, *string.ascii_lowercase, *(f"##{c}" for c in string.ascii_lowercase)]
TINY_LENGTH = 32
MEAN = {"pooling_mode_mean_tokens": True, "word_embedding_dimension": 32}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def write_modules(folder, *kinds, pooling=None):
    paths = ["", *(f"{n}_{kind}" for n, kind in enumerate(kinds, start=1))]
    types = [f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds)]
    modules = [{"name": f"m{p}", "path": p, "type": t} for p, t in zip(paths, types, strict=True)]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling or MEAN)


def tiny_encoder(folder, kind="bert", **options):
    """A sentence-transformers folder whose tokens are letters."""
    torch.manual_seed(0)
    inner = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        num_attention_heads=2,
        num_hidden_layers=2,
        max_position_embeddings=48,
        pad_token_id=1,
        **inner,
        **options,
    )
    model = transformers.AutoModel.from_config(config)
    for parameter in model.parameters():  # as made, biases are 0 and would hide a mix-up
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": TINY_LENGTH})
    write_modules(folder, "Pooling", "Normalize")
    return folder


def token_vectors(name, texts, max_length):
    """Each text's own [tokens, width], computed with no padding at all."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    rows = tokenizer(texts, truncation=True, max_length=max_length)["input_ids"]
    with torch.no_grad():
        return [model(torch.tensor([row])).last_hidden_state[0] for row in rows]


def embeddings(name, texts, max_length=TINY_LENGTH):
    means = torch.stack([tokens.mean(0) for tokens in token_vectors(name, texts, max_length)])
    return torch.nn.functional.normalize(means).numpy()


def _resnet(depths, widths, stem, classes):
    kind = "bottleneck" if depths[0] == 3 else "basic"
    config = transformers.ResNetConfig(
        embedding_size=stem, hidden_sizes=widths, depths=depths, layer_type=kind, num_labels=classes
    )
    return transformers.ResNetForImageClassification(config).eval()


def _timm_name(name):
    name = name.replace("classifier.1", "fc").replace("resnet.embedder.embedder", "layer.0")
    stage = r"resnet\.encoder\.stages\.(\d)\.layers"
    name = re.sub(stage, lambda found: f"layer{int(found[1]) + 1}", name)
    name = name.replace("shortcut.convolution", "downsample.0")
    name = name.replace("shortcut.normalization", "downsample.1")
    short = {"convolution": "conv", "normalization": "bn"}
    return re.sub(r"layer\.(\d)\.(\w+)", lambda m: f"{short[m[2]]}{int(m[1]) + 1}", name)


def tiny_resnet(folder, classes=10):
    """A narrow ResNet-18 in timm's format, for images of 32 x 32."""
    torch.manual_seed(0)
    state = _resnet([2, 2, 2, 2], [8, 8, 16, 16], 8, classes).state_dict()
    for name, tensor in state.items():
        if tensor.ndim == 1:
            tensor += torch.rand_like(tensor) * (1 if "running_var" in name else 0.2)
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.875}
    config = {"architecture": "resnet18", "num_classes": classes, "pretrained_cfg": settings}
    write_json(folder / "config.json", config)
    save_file({_timm_name(name): t for name, t in state.items()}, folder / "model.safetensors")
    return folder


def logits(checkpoint, pixels):
    """transformers' ResNet, given a timm checkpoint's weights."""
    state = load_file(checkpoint)
    last = 3 if "layer1.0.conv3.weight" in state else 2
    widths = [len(state[f"layer{stage}.0.conv{last}.weight"]) for stage in (1, 2, 3, 4)]
    depths = [3, 4, 6, 3] if last == 3 else [2, 2, 2, 2]
    model = _resnet(depths, widths, len(state["conv1.weight"]), len(state["fc.bias"]))
    model.load_state_dict({name: state.pop(_timm_name(name)) for name in model.state_dict()})
    assert not state
    with torch.no_grad():
        return model(torch.tensor(np.asarray(pixels))).logits.numpy()
