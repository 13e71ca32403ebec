import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.torch import load_file, save_file

import lapilli as lp
from lapilli.models import ImageClassifier
from tests.models import references
from tests.models.references import edit_json

RESNET18 = "timm/resnet18.a1_in1k"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return references.tiny_resnet(tmp_path_factory.mktemp("resnet"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def photo(width, height, seed=0):
    blotches = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


@pytest.mark.turns(2)
@pytest.mark.pretrained
@pytest.mark.parametrize("name", [RESNET18, "timm/resnet50.a1_in1k"])
def test_published_models_agree_with_pytorch(one_engine, name):
    net = ImageClassifier.from_pretrained(name, one_engine)
    image = photo(640, 480)
    pixels = net.preprocess([image])
    # The shorter side goes to floor(224 / 0.95), and the centre is kept.
    cropped = np.asarray(image.resize((313, 235), Image.Resampling.BICUBIC))[6:230, 44:268]
    normalised = (cropped / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert_allclose(pixels[0], normalised.transpose(2, 0, 1), rtol=0, atol=1e-6)
    expected = references.logits(hf_hub_download(name, "model.safetensors"), pixels)
    assert_allclose(net(one_engine.matrix(pixels)).numpy(), expected, rtol=0, atol=1e-3)
    assert (len(net.labels), net.labels[281]) == (1000, "tabby, tabby cat")


@pytest.mark.thorough
@pytest.mark.pretrained
def test_float16_takes_half_the_memory(one_engine):
    def load_and_run(dtype):
        with lp.Engine(binding=one_engine.binding) as engine:
            net = ImageClassifier.from_pretrained(RESNET18, engine, dtype)
            return net(net.preprocess([photo(300, 300)])).numpy(), engine.memory().live_bytes

    (expected, full), (found, half) = load_and_run("float32"), load_and_run("float16")
    assert half <= 0.51 * full
    assert found.dtype == np.float32
    assert_allclose(found, expected, rtol=0, atol=0.05)


@pytest.mark.thorough(binding="kompute")
def test_other_sizes_agree_with_pytorch_on_each_binding(engine, original):
    pixels = np.random.default_rng(0).standard_normal((2, 3, 37, 50), np.float32)
    net = ImageClassifier.from_pretrained(original, engine)
    expected = references.logits(original / "model.safetensors", pixels)
    assert_allclose(net(engine.matrix(pixels)).numpy(), expected, rtol=0, atol=1e-5)
    assert net(pixels[:0]).numpy().shape == (0, 10)


def test_classify_ranks_each_image_under_the_models_own_labels(one_engine, folder):
    edit_json(folder / "config.json", label_names=list("abcdefghij"))
    net = ImageClassifier.from_pretrained(folder, one_engine)
    images = [photo(40 + seed, 50, seed) for seed in range(19)]
    logits = references.logits(folder / "model.safetensors", net.preprocess(images))
    expected = torch.tensor(logits).softmax(1).topk(3)
    found = net.classify(images, top=3)
    assert [[each.class_id for each in row] for row in found] == expected.indices.tolist()
    assert_allclose([[each.probability for each in row] for row in found], expected.values, 1e-5)
    assert all(each.label == "abcdefghij"[each.class_id] for row in found for each in row)


def test_a_thin_strip_is_cropped_without_growing_first(one_engine, original):
    strip = Image.new("RGB", (4_000_000, 1), "red")
    strip.paste("blue", (1_999_990, 0, 2_000_010, 1))
    net = ImageClassifier.from_pretrained(original, one_engine)
    assert np.array_equal(net.preprocess(strip), net.preprocess(Image.new("RGB", (9, 9), "blue")))


def test_wrong_pixels_are_refused(one_engine, original):
    net = ImageClassifier.from_pretrained(original, one_engine)
    with pytest.raises(lp.ShapeError, match=r"\[N, 3, H, W\], got \[1, 32, 32, 3\]"):
        net(np.zeros((1, 32, 32, 3)))
    with pytest.raises(lp.DTypeError, match="preprocess"):
        net(np.zeros((1, 3, 32, 32), np.uint8))
    with pytest.raises(lp.ArgumentError, match="top is 0"):
        net.classify([], top=0)
    with lp.Engine(binding=one_engine.binding) as other, pytest.raises(lp.EngineMismatchError):
        net(other.zeros((1, 3, 32, 32)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "resnet18d"}, "resnet18d"),
        ({"global_pool": "max"}, "global_pool"),
        ({"num_classes": 11}, "fc.weight"),
        ({"pretrained_cfg": {"crop_mode": "border"}}, "'border'"),
        ({"pretrained_cfg": {"input_size": [224]}}, "input_size"),
        ({"pretrained_cfg": {"mean": [0, 0]}}, "mean"),
    ],
)
def test_an_unknown_model_is_refused_by_name(one_engine, folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(lp.LapilliError, match=message):
        ImageClassifier.from_pretrained(folder, one_engine)


@pytest.mark.pretrained
def test_a_cached_classifier_starts_without_the_packages_it_does_not_need(one_engine):
    ImageClassifier.from_pretrained(RESNET18, one_engine)
    script = (
        f"import sys, lapilli; lapilli.models.ImageClassifier.from_pretrained({RESNET18!r});"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "lapilli.io.checkpoint" in loaded
    assert not {"PIL", "tokenizers", "tqdm", "huggingface_hub.file_download"} & set(loaded)


def test_probabilities_that_are_not_finite_rank_nothing(one_engine, folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"fc.bias": tensors["fc.bias"] * np.nan}, folder / "model.safetensors")
    with pytest.raises(lp.CheckError, match="is not finite"):
        ImageClassifier.from_pretrained(folder, one_engine).classify([photo(40, 30)])
