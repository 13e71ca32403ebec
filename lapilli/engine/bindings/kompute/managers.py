"""Kompute's managers. Each makes a Vulkan instance of its own, so a process has one per device."""

import atexit
import ctypes
import logging
import os
from dataclasses import dataclass
from typing import Any

from lapilli.base.errors import DeviceError, MissingExtraError
from lapilli.engine.bindings import discovery
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.loader import exclusive


@dataclass(eq=False)
class Manager:
    """Engines may share its queue, since `kp` holds the interpreter's lock through every call."""

    native: Any
    users: int = 0
    allocations: int = 0
    lost: bool = False


_managers: dict[int, Manager] = {}  # by the device's index


def import_kp() -> Any:
    root = logging.getLogger()
    guard = logging.NullHandler()  # kp calls basicConfig, which leaves a root with handlers alone
    root.addHandler(guard)
    try:
        import kp
    except ImportError as error:  # absent, or built against libraries that have since changed
        raise MissingExtraError(
            f"Kompute cannot be imported ({error}); use binding='direct', or build Lapilli's "
            "'kompute' extra with scripts/setup"
        ) from error
    finally:
        root.removeHandler(guard)
    return kp


def acquire(device: Device) -> Manager:
    with exclusive():
        manager = _managers.get(device.index)
        if manager is None or manager.lost:
            manager = _managers[device.index] = Manager(_open(device))
            # Registered anew so as to run before the exit handlers of the driver just loaded.
            atexit.unregister(destroy_idle)
            atexit.register(destroy_idle)
        manager.users += 1
        return manager


def release(manager: Manager) -> None:
    with exclusive():
        manager.users -= 1
        if manager.lost and not manager.users:
            manager.native.destroy()


def destroy_idle() -> None:
    for index, manager in list(_managers.items()):
        if not manager.users:
            del _managers[index]
            manager.native.destroy()


def _open(device: Device) -> Any:
    """Kompute tells no UUID, so its device is the one with the same name and rank among those."""
    kp, unseen = import_kp(), DeviceError(f"Kompute cannot see {device.name}; use binding='direct'")
    if device.hardware.portability:  # it does not ask for such drivers, and aborts with no other
        raise unseen
    before = [other for other in discovery.devices() if other.index < device.index]
    rank = sum(other.name == device.name for other in before)
    guess = device.index - sum(other.hardware.portability for other in before)
    try:
        manager = kp.Manager(guess)
        listed = enumerate(manager.list_devices())
        places = [place for place, found in listed if found["device_name"] == device.name]
        if places[rank : rank + 1] == [guess]:
            return manager
        manager.destroy()
        if rank >= len(places):
            raise unseen
        return kp.Manager(places[rank])
    except DeviceError:
        raise
    except RuntimeError as error:
        raise DeviceError(f"Kompute could not open {device.name}: {error}") from error


def _disown_after_fork() -> None:
    # Destroying the parent's objects would wait for driver threads that the child lacks.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_managers.values())))
    _managers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
