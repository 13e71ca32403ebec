"""From the GPU that Ray assigned to the Vulkan device that it is.

Ray tells a worker its GPU through variables of CUDA, HIP and Level Zero. Vulkan does not go by
them, and numbers devices in its own order, software drivers included.
"""

import os
import subprocess
from collections.abc import Sequence

import lapilli as lp
from lapilli.engine.bindings.loader import CONTAINER_ADVICE

_VENDOR_VARIABLES = {
    "NVIDIA": ("CUDA_VISIBLE_DEVICES",),
    "AMD": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "Intel": ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
}


def device_of(gpu: str, devices: Sequence[lp.Device]) -> lp.Device:
    """`gpu` is one of `ray.get_gpu_ids()`: a number, or NVIDIA's "GPU-" and a UUID."""
    cards = _cards(devices)
    if not cards:
        raise lp.DeviceError(
            f"Ray assigned GPU {gpu}, but Vulkan sees no GPU on this node; install its Vulkan "
            f"driver ({CONTAINER_ADVICE}), or set LAPILLI_DEVICE"
        )
    if cards[0].vendor == "AMD":
        gpu = _behind_rocr(gpu)
    uuid = None if gpu.isdigit() else gpu
    if uuid is None and cards[0].vendor == "NVIDIA":
        uuid = _nvidia_uuids().get(gpu)
    if uuid is not None:
        digits = uuid.partition("-")[2].replace("-", "").lower()
        found = [card for card in cards if digits and card.uuid.startswith(digits)]
    else:
        found = cards[int(gpu) : int(gpu) + 1]
    if len(found) != 1:
        listing = "; ".join(f"{card.index}: {card.name} ({card.uuid})" for card in cards)
        raise lp.DeviceError(
            f"Ray assigned GPU {uuid or gpu}, which is not one of Vulkan's: {listing}; "
            "set LAPILLI_DEVICE on this node"
        )
    return found[0]


def _behind_rocr(gpu: str) -> str:
    """Where both of ROCm's variables are set, HIP's numbers count within ROCR's list."""
    listed = [entry.strip() for entry in os.environ.get("ROCR_VISIBLE_DEVICES", "").split(",")]
    if not (os.environ.get("HIP_VISIBLE_DEVICES") and any(listed) and gpu.isdigit()):
        return gpu
    if int(gpu) >= len(listed):
        raise lp.DeviceError(
            f"Ray assigned GPU {gpu}, but ROCR_VISIBLE_DEVICES lists only {len(listed)}; "
            "HIP_VISIBLE_DEVICES counts within that list"
        )
    return listed[int(gpu)]


def _cards(devices: Sequence[lp.Device]) -> list[lp.Device]:
    """The GPUs that Ray counts, each once, discrete ones first."""
    cards = [device for device in devices if not device.is_software]
    for vendor, variables in _VENDOR_VARIABLES.items():
        own = [card for card in cards if card.vendor == vendor]
        if own and any(os.environ.get(variable) for variable in variables):
            cards = own
            break
    # A card with two drivers is listed twice. Mesa builds its UUIDs from the PCI address.
    unique = {card.uuid or str(card.index): card for card in reversed(cards)}
    return sorted(unique.values(), key=lambda card: (card.type != "discrete", card.uuid))


def _nvidia_uuids() -> dict[str, str]:
    command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = (line.partition(",") for line in listing.stdout.splitlines())
    return {index.strip(): uuid.strip() for index, _, uuid in rows}
