import json
from pathlib import Path

import pytest
from PIL import Image

from lapilli.cli.main import main
from lapilli.models import ImageClassifier
from tests.models import references


@pytest.fixture
def classify(one_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    references.tiny_resnet(tmp_path)
    Image.new("RGB", (50, 40), "red").save("red.jpg")
    Image.radial_gradient("L").save("grey.png")
    return lambda *words: main(
        ["classify", "--model", ".", "--binding", one_engine.binding, *words]
    )


def test_each_image_is_printed_with_its_top_classes(classify, one_engine, capsys):
    expected = ImageClassifier.from_pretrained(".", one_engine).classify(["red.jpg", "grey.png"])
    assert classify("red.jpg", "grey.png", "--json") == 0
    assert json.loads(capsys.readouterr().out) == [
        {"image": name, "classes": [each._asdict() for each in classes]}
        for name, classes in zip(["red.jpg", "grey.png"], expected, strict=True)
    ]
    assert classify("red.jpg", "--top", "1") == 0
    best = expected[0][0]
    assert capsys.readouterr().out.split() == ["red.jpg", f"{best.probability:.1%}", best.label]


def test_an_unreadable_file_does_not_cost_the_others_their_results(classify, capsys):
    Path("page.jpg").write_text("<html>")
    assert classify("page.jpg", "red.jpg", "gone.jpg", "--json") == 2
    printed = capsys.readouterr()
    assert [result["image"] for result in json.loads(printed.out)] == ["red.jpg"]
    assert "page.jpg is not an image" in printed.err
    assert "gone.jpg: No such file" in printed.err
