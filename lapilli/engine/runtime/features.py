"""Which of a device's features an engine leaves off, and why."""

from lapilli.engine.bindings.device import FEATURES, Device, disabled_features
from lapilli.engine.bindings.verdicts import Verdicts, warn_once
from lapilli.engine.lowering.target import withheld
from lapilli.engine.runtime.compiler import Compiler

# Without one of these, a card's products take much longer.
_MATRIX_FEATURES = ("cooperative_matrix", "cooperative_bfloat16", "integer_dot")


def fatal_features(device: Device) -> dict[str, str]:
    """The features whose trial has killed a process or lost the device, each with the remedy."""
    verdicts = Verdicts(device.name, device.driver)
    return {feature: reason for feature in FEATURES if (reason := verdicts.fatal(feature))}


def usable_part(device: Device, binding: str, compiler: Compiler) -> Device:
    """The device with the features to use. It warns, once, of those that the user could regain."""
    disabled = disabled_features()
    fatal = {name: why for name, why in fatal_features(device).items() if name not in disabled}
    for feature, reason in fatal.items():
        warn_once(f"{feature} stays off on {device.name}: {reason}")
    device = device.without([*withheld(device), *disabled, *fatal])
    lacking = compiler.lacking()
    missed = [name for name in _MATRIX_FEATURES if name in device.features and name in lacking]
    if missed and not device.is_software and binding != "kompute":
        warn_once(
            f"{device.name} runs without {' and '.join(missed)}, so its matrix products are "
            f"slower: {lacking[missed[0]]}"
        )
    return device.without(lacking)
