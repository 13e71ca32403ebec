"""Every error that Lapilli raises. Each is also the built-in that a Python user would catch."""


class LapilliError(Exception):
    """The base of all of Lapilli's errors."""


class ShapeError(LapilliError, ValueError):
    """A rank or a size is wrong."""


class ArgumentError(LapilliError, ValueError):
    """An attribute, option or setting has a value that makes no sense."""


class LimitError(LapilliError, ValueError):
    """A size does not fit 32 bits, or passes a limit of the device or of Lapilli."""


class EngineMismatchError(LapilliError, ValueError):
    """Matrices of different engines met in one op."""


class FormatError(LapilliError, ValueError):
    """A file is cut, damaged, of another kind or of a newer version."""


class OutOfRangeError(LapilliError, IndexError):
    """An index or an axis is out of range."""


class AxisError(OutOfRangeError, ShapeError):
    """An axis is out of range. As in NumPy, this is both an index error and a value error."""


class DTypeError(LapilliError, TypeError):
    """An element type, or the type of an argument, is wrong."""


class UnsupportedError(LapilliError, NotImplementedError):
    """The request is valid, but Lapilli does not offer it."""


class MissingExtraError(UnsupportedError, ImportError):
    """An optional package is not installed."""


class CompileError(LapilliError, RuntimeError):
    """A shader did not compile, or there is no compiler."""


class CaptureError(LapilliError, RuntimeError):
    """A captured function did something that cannot be replayed."""


class GradientError(LapilliError, RuntimeError):
    """A gradient cannot be taken: an op has no rule, or a value that a rule needs is gone."""


class CheckError(LapilliError, RuntimeError):
    """An op broke its contract while `LAPILLI_CHECK=1`, or an emulated card met a hazard."""


class DeviceError(LapilliError, RuntimeError):
    """There is no usable device, it was lost, or its engine is closed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device has no room for a buffer."""
