"""The mapping is tested on made-up device lists: no real card has run it."""

import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

import lapilli as lp
from lapilli.ray import actors, gpus


@pytest.fixture
def node(one_engine, monkeypatch):
    for variables in gpus._VENDOR_VARIABLES.values():
        for variable in variables:
            monkeypatch.delenv(variable, raising=False)

    def with_cards(variable, *cards):
        monkeypatch.setenv(variable, "1")
        listed = [("Mesa", "cpu", "00"), *cards]
        return [
            replace(one_engine.device, index=index, vendor=vendor, type=kind, uuid=uuid * 16)
            for index, (vendor, kind, uuid) in enumerate(listed)
        ]

    return with_cards


def test_nvidia_cards_are_matched_by_uuid(node, monkeypatch):
    cards = [("NVIDIA", "discrete", "aa"), ("NVIDIA", "discrete", "bb")]
    devices = node("CUDA_VISIBLE_DEVICES", ("Intel", "integrated", "11"), *cards)
    listing = SimpleNamespace(stdout="0, GPU-bbbbbbbb-bbbb\n1, GPU-aaaaaaaa-aaaa\n")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: listing)
    found = [gpus.device_of(gpu, devices).index for gpu in ("0", "1", "GPU-BBBBBBBB-BBBB")]
    assert found == [3, 2, 3]
    with pytest.raises(lp.DeviceError, match="GPU-cccc, which is not one of Vulkan's"):
        gpus.device_of("GPU-cccc", devices)


@pytest.mark.parametrize(
    ("vendor", "variable"), [("AMD", "HIP_VISIBLE_DEVICES"), ("Intel", "ZE_AFFINITY_MASK")]
)
def test_other_cards_are_counted_within_their_vendor_and_once(node, vendor, variable):
    cards = [(vendor, "discrete", uuid) for uuid in ("09", "03", "09", "03")]
    devices = node(variable, ("NVIDIA", "discrete", "01"), *cards)
    assert [gpus.device_of(gpu, devices).index for gpu in "01"] == [3, 2]
    with pytest.raises(lp.DeviceError, match="GPU 2"):
        gpus.device_of("2", devices)


def test_an_assigned_gpu_never_becomes_a_software_driver(node, one_engine, monkeypatch):
    devices = node("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(lp, "devices", lambda: devices)
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.get_gpu_ids", lambda: [1])
    monkeypatch.delenv("LAPILLI_DEVICE", raising=False)
    with pytest.raises(lp.DeviceError, match="Ray assigned GPU 1, but Vulkan sees no GPU"):
        actors._open_engine(None, None)
    monkeypatch.setenv("LAPILLI_DEVICE", str(one_engine.device.index))
    with actors._open_engine(None, one_engine.binding) as engine:
        assert engine.device.name == one_engine.device.name


def test_hips_numbers_count_within_rocrs_list(node, monkeypatch):
    cards = [("AMD", "discrete", uuid) for uuid in ("01", "02", "03", "04")]
    devices = node("HIP_VISIBLE_DEVICES", *cards)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3, 1")
    assert [gpus.device_of(gpu, devices).uuid[:2] for gpu in "01"] == ["04", "02"]
    with pytest.raises(lp.DeviceError, match="ROCR_VISIBLE_DEVICES lists only 2"):
        gpus.device_of("2", devices)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES")
    assert gpus.device_of("1", devices).uuid[:2] == "02"
