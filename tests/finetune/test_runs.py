"""Whole runs: their losses against PEFT's, saving and resuming, and what they refuse."""

import dataclasses
import errno
import io
import json
import re
import shutil
import threading
from datetime import date
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

import lapilli as lp
from lapilli.cli.finetune import _Printer
from lapilli.cli.main import main
from lapilli.cli.status import Status
from lapilli.finetune import DivergenceError, Progress, finetune
from lapilli.finetune.batches import batch_indices
from lapilli.finetune.output import Output, Saved
from lapilli.finetune.settings import target_names
from lapilli.models.loading import open_decoder
from tests.finetune import adapters
from tests.models import decoders

DATA = [{"prompt": f"{n}+{n}=", "completion": f"{'twice' if n % 3 else ''} {n}"} for n in range(6)]
OPTIONS = {"batch_size": 4, "lr": 3e-3, "targets": ["q_proj", "down_proj"]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return decoders.tiny_decoder(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


@pytest.fixture
def train(base, one_engine):
    def run(output, model=base, data=DATA, **options):
        return finetune(model, data, output, engine=one_engine, **OPTIONS | options)

    return run


def contents(path):
    return {each.name: content(each) for each in path.rglob("*") if each.is_file()}


def content(path):
    """The safetensors library writes metadata in any order, so such a header is parsed."""
    data = path.read_bytes()
    if path.suffix != ".safetensors":
        return data
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def interrupt_at(step):
    def on_progress(report):
        if report.step == step:
            raise KeyboardInterrupt

    return on_progress


def test_twenty_steps_give_pefts_losses(base, one_engine, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(decoders.reference(base), config)
    model.save_pretrained(tmp_path / "start")
    options = {"batch_size": 4, "lr": 3e-3, "weight_decay": 0.1, "adapter": tmp_path / "start"}
    reports = finetune(base, DATA, tmp_path / "end", steps=20, engine=one_engine, **options)

    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=3e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 5, 1))
    tokenizer, losses = decoders.byte_tokenizer(), []

    def loss_of(model, lines):
        ids, labels = torch.zeros(len(lines), 16).long(), torch.full((len(lines), 16), -100)
        for row, line in enumerate(lines):
            whole = torch.tensor([*tokenizer.encode(line["prompt"] + line["completion"]).ids, 2])
            start = len(tokenizer.encode(line["prompt"]).ids)
            ids[row, : len(whole)], labels[row, start : len(whole)] = whole, whole[start:]
        return model(ids, labels=labels).loss

    for step in range(20):
        loss = loss_of(model, [DATA[index] for index in batch_indices(len(DATA), 4, 0, step)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4
    np.testing.assert_allclose([report.loss for report in reports[1:]], losses, atol=1e-3)
    saved = peft.PeftModel.from_pretrained(decoders.reference(base), tmp_path / "end")
    assert loss_of(saved, DATA).item() == pytest.approx(loss_of(model, DATA).item(), abs=1e-3)


@pytest.mark.thorough(name="adapter")
@pytest.mark.parametrize("name", ["adapter.gguf", "adapter"])
def test_an_interrupted_or_extended_run_gives_an_unbroken_runs_files(train, tmp_path, name):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    expected = train(whole / name, steps=7)
    with pytest.raises(KeyboardInterrupt):
        train(broken / name, steps=5, on_progress=interrupt_at(3))
    reports = train(broken / name, steps=7)
    assert [report.step for report in reports] == [3, 4, 5, 6, 7]
    assert [report.loss for report in reports[1:]] == [report.loss for report in expected[4:]]
    assert contents(broken) == contents(whole)


def test_an_adapters_dropout_applies_to_steps_alone_and_resumes(train, base, tmp_path):
    start = adapters.written(adapters.with_random_adapter(base, ["down_proj"]), tmp_path / "start")
    options = {"adapter": start, "targets": None, "held_out": 1}
    plain = train(tmp_path / "plain", steps=1, **options)
    config = start / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_dropout": 0.5}))
    whole = train(tmp_path / "whole", steps=2, **options)
    assert whole[0].held_out_loss == plain[0].held_out_loss
    assert abs(whole[1].loss - plain[1].loss) > 1e-3
    assert peft.LoraConfig.from_pretrained(tmp_path / "whole").lora_dropout == 0.5
    with pytest.raises(lp.ArgumentError, match="another adapter to start from"):
        train(tmp_path / "plain", steps=2, **options)
    for steps in (1, 2):
        train(tmp_path / "broken", steps=steps, **options)
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


def test_targets_may_be_a_text_and_all_linear_is_the_default(train, tmp_path):
    assert target_names("v_proj, q_proj") == target_names(["q_proj", "v_proj"])
    for targets in ("", [], [3], 3):
        with pytest.raises(lp.DTypeError, match="targets must be"):
            target_names(targets)
    train(tmp_path / "a.gguf", steps=1, targets="all-linear")
    assert [report.step for report in train(tmp_path / "a.gguf", steps=1, targets=None)] == [1]


def test_another_runs_adapter_is_neither_resumed_nor_replaced_unasked(train, base, tmp_path):
    path = tmp_path / "out" / "adapter.gguf"
    train(path, steps=2)
    before = contents(path.parent)
    other = decoders.tiny_decoder(tmp_path / "other", num_hidden_layers=1, rms_norm_eps=0.1)
    start = adapters.written(adapters.with_random_adapter(base), tmp_path / "start")
    for options, words in [
        ({"lr": 0.1}, r"lr=0.003 \(not 0.1\)"),
        ({"rank": 4, "seed": 1}, r"rank=8 \(not 4\), seed=0 \(not 1\)"),
        ({"data": DATA[::-1]}, "other data"),
        ({"model": other}, "another model"),
        ({"quantize": "q8_0"}, "another model"),
        ({"adapter": start, "targets": None}, "with another adapter to start from, so"),
        ({"steps": 1}, "has had 2 steps"),
        ({"epochs": 2}, "both set the length"),
    ]:
        with pytest.raises(lp.ArgumentError, match=words):
            train(path, **{"steps": 3} | options)
    shutil.copy(path, tmp_path / "lone.gguf")
    with pytest.raises(lp.ArgumentError, match="no training state"):
        train(tmp_path / "lone.gguf")
    assert contents(path.parent) == before

    reports = train(tmp_path / "lone.gguf", steps=1, seed=1, overwrite=True)
    assert [report.step for report in reports] == [0, 1]
    shutil.copy(tmp_path / "lone.gguf", path)
    with pytest.raises(lp.ArgumentError, match="is not the adapter that"):
        train(path, steps=3)
    path.write_bytes(before[path.name])
    state = path.with_name("adapter.gguf.state")
    state.write_bytes(state.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(lp.FormatError, match="is damaged"):
        train(path, steps=3)


@pytest.fixture
def stored(tmp_path, one_engine):
    """A copy of a model and of a run of two steps, which a release saved on 2 January 2020.

    The model's template writes the date. Never write these files anew.
    """
    shutil.copytree(Path(__file__).parent / "data" / "state-2", tmp_path, dirs_exist_ok=True)

    def run(**options):
        paths = (tmp_path / name for name in ("model", "data.jsonl", "adapter.gguf"))
        return finetune(*paths, engine=one_engine, lr=0.03, targets=["down_proj"], **options)

    return run


def test_a_stored_state_resumes_on_a_later_day_with_the_unbroken_runs_losses(stored, tmp_path):
    reports = stored(steps=5)
    assert [report.step for report in reports] == [2, 3, 4, 5]
    expected = json.loads((tmp_path / "losses.json").read_text())[2:]
    np.testing.assert_allclose([report.loss for report in reports[1:]], expected, atol=1e-3)


def test_a_changed_chat_template_is_not_resumed(stored, tmp_path):
    settings = tmp_path / "model" / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("%Y", "%y"))
    with pytest.raises(lp.ArgumentError, match="another tokenizer or chat template"):
        stored(steps=2)


def test_a_state_whose_adapter_is_gone_is_replaced_only_on_request(stored, tmp_path):
    (tmp_path / "adapter.gguf").unlink()
    assert Output(tmp_path / "adapter.gguf", overwrite=False).day != date(2020, 1, 2)
    before = contents(tmp_path)
    with pytest.raises(lp.ArgumentError, match=r"is gone, but .* still holds a run"):
        stored(epochs=0.5)
    assert contents(tmp_path) == before
    assert [report.step for report in stored(epochs=0.5, overwrite=True)] == [0, 1]


def test_a_save_that_fails_leaves_the_last_one(stored, tmp_path):
    class FullDisk:
        def write(self, *arguments):
            raise OSError(errno.ENOSPC, "No space left on device")

    before, output = contents(tmp_path), Output(tmp_path / "adapter.gguf", overwrite=True)
    with pytest.raises(OSError, match="No space"):
        output.save(Saved(1, {"a": np.ones(1)}), {"seed": 1}, FullDisk())
    assert contents(tmp_path) == before


def test_what_is_no_adapter_is_never_overwritten(train, base, tmp_path):
    decoders.to_gguf(base, tmp_path / "model.gguf")
    (tmp_path / "folder.gguf").mkdir()
    for name in ("data.jsonl", "text.gguf", "new.gguf.state"):
        (tmp_path / name).write_text("{}")
    before = contents(tmp_path), contents(base)
    names = ("model.gguf", "folder.gguf", "data.jsonl", "text.gguf", "new.gguf", "a.safetensors")
    for output in (base, tmp_path, *(tmp_path / name for name in names)):
        with pytest.raises(lp.ArgumentError, match=re.escape(str(output))):
            train(output, overwrite=True)
    with pytest.raises(NotADirectoryError):
        train(tmp_path / "data.jsonl" / "adapter.gguf", model="not even opened")
    assert (contents(tmp_path), contents(base)) == before


def test_a_loss_that_is_not_finite_leaves_the_last_adapter_that_gave_a_finite_one(train, tmp_path):
    """Each step multiplies the matrices by about a million, until they overflow."""
    options = {"weight_decay": 1e6, "lr": 1.0, "warmup_steps": 0, "save_every": 0}
    with pytest.raises(DivergenceError, match="keeps the adapter of step") as error:
        train(tmp_path / "a.gguf", steps=30, **options)
    failed, kept = map(int, re.findall(r"step (\d+)", str(error.value)))
    assert kept == failed - 1
    saved = contents(tmp_path)
    with pytest.raises(DivergenceError):  # now the update that overflows is the last one
        train(tmp_path / "a.gguf", steps=failed, **options)
    assert contents(tmp_path) == saved


@pytest.mark.filterwarnings("ignore:1 of 7 lines are cut")
def test_a_model_that_does_not_fit_is_refused_with_advice(train, base, one_engine, tmp_path):
    use = one_engine.memory()
    free = open_decoder(base).weight_bytes() + 2**21
    data = [*DATA, {"text": "x" * 250}]
    with pytest.MonkeyPatch.context() as patch:
        small = dataclasses.replace(use, budget_bytes=use.live_bytes + free)
        patch.setattr(one_engine, "memory", lambda: small)
        with pytest.raises(lp.OutOfMemoryError, match=r"longest example is data\[6\]") as error:
            train(tmp_path / "a.gguf", data=data)
        length = int(re.search(r"batch_size=1 and max_length=(\d+)", str(error.value))[1])
        advised = {"batch_size": 1, "max_length": length, "truncate": True}
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "a.gguf", data=data, on_progress=interrupt_at(0), **advised)
    assert contents(tmp_path) == {}


def test_the_command_reports_its_losses_and_speaks_of_its_options(base, tmp_path, capsys):
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps(line) for line in DATA * 20))
    words = ["finetune", str(base), str(data), "-o", str(tmp_path / "a.gguf"), "--steps", "4"]
    words += ["--targets", "q_proj,down_proj"]
    assert main(words) == 0
    printed = capsys.readouterr()
    assert (
        "training on 114 examples for 4 steps at a rate of 0.001; 6 lines are held" in printed.err
    )
    first, *_, last = printed.out.splitlines()
    assert re.fullmatch(r"step 4/4  loss [\d.]+  [\d,]+ tokens/s  held-out loss [\d.]+", last)
    assert float(last.split()[-1]) < float(first.removeprefix("step 0/4  held-out loss "))
    assert main(words) == 0
    assert capsys.readouterr().err.endswith("has had its 4 steps; more --steps or --epochs go on\n")
    assert main([*words, "--lr", "0.01"]) == 2
    error = capsys.readouterr().err
    assert "--lr 0.001 (not 0.01)" in error
    assert error.endswith("start again with --overwrite\n")


def test_a_log_gets_no_status_lines_once_training_has_begun():
    log = io.StringIO()
    line = Status(log, "loading", since=-1e9)
    _Printer(line, "a.gguf", shows_rates=True).show(Progress(0, 30, 6, (), 1e-3))
    watcher = threading.Thread(target=line.watch)
    watcher.start()
    watcher.join(1)
    line.end()
    assert log.getvalue() == ""
