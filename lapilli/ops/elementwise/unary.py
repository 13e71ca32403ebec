"""Elementwise functions of one matrix, apart from the activations."""

import builtins

from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.elementwise.functions import elementwise


def _unary(name: str, x: Matrix) -> Matrix:
    return elementwise(name, arguments.matrix(x, name))


def _rounded(name: str, x: Matrix) -> Matrix:
    return _unary(name, x) if arguments.matrix(x, name).dtype in FLOATS else x.astype(x.dtype)


def abs(x: Matrix) -> Matrix:
    """The magnitude."""
    return _unary("absolute", x)


def negative(x: Matrix) -> Matrix:
    """`-x`."""
    return _unary("negative", x)


def sign(x: Matrix) -> Matrix:
    """-1, 0 or 1. NaN stays NaN, as in NumPy."""
    return _unary("sign", x)


def rsqrt(x: Matrix) -> Matrix:
    """1 / sqrt(x)."""
    return _unary("rsqrt", x)


def log2(x: Matrix) -> Matrix:
    """The logarithm to base 2, exact for a power of two."""
    return _unary("log2", x)


def log10(x: Matrix) -> Matrix:
    """The logarithm to base 10."""
    return _unary("log10", x)


def log1p(x: Matrix) -> Matrix:
    """log(1 + x), accurate for small x too."""
    return _unary("log1p", x)


def expm1(x: Matrix) -> Matrix:
    """exp(x) - 1, accurate for small x too."""
    return _unary("expm1", x)


def erf(x: Matrix) -> Matrix:
    """The error function."""
    return _unary("erf", x)


def softplus(x: Matrix) -> Matrix:
    """log(1 + exp(x)), which never overflows."""
    return _unary("softplus", x)


def sin(x: Matrix) -> Matrix:
    """The sine of radians, accurate at any size."""
    return _unary("sin", x)


def cos(x: Matrix) -> Matrix:
    """The cosine of radians."""
    return _unary("cos", x)


def tan(x: Matrix) -> Matrix:
    """The tangent of radians."""
    return _unary("tan", x)


def arcsin(x: Matrix) -> Matrix:
    """The inverse sine: NaN outside -1 to 1."""
    return _unary("arcsin", x)


def arccos(x: Matrix) -> Matrix:
    """The inverse cosine: NaN outside -1 to 1."""
    return _unary("arccos", x)


def arctan(x: Matrix) -> Matrix:
    """The inverse tangent."""
    return _unary("arctan", x)


def sinh(x: Matrix) -> Matrix:
    """The hyperbolic sine."""
    return _unary("sinh", x)


def cosh(x: Matrix) -> Matrix:
    """The hyperbolic cosine."""
    return _unary("cosh", x)


def arcsinh(x: Matrix) -> Matrix:
    """The inverse hyperbolic sine."""
    return _unary("arcsinh", x)


def arccosh(x: Matrix) -> Matrix:
    """The inverse hyperbolic cosine: NaN below 1."""
    return _unary("arccosh", x)


def arctanh(x: Matrix) -> Matrix:
    """The inverse hyperbolic tangent: NaN outside -1 to 1."""
    return _unary("arctanh", x)


def isinf(x: Matrix) -> Matrix:
    """Whether each element is infinite."""
    return _unary("isinf", x)


def isfinite(x: Matrix) -> Matrix:
    """Whether each element is neither infinite nor NaN."""
    return _unary("isfinite", x)


def floor(x: Matrix) -> Matrix:
    """The nearest whole number below, in x's type."""
    return _rounded("floor", x)


def ceil(x: Matrix) -> Matrix:
    """The nearest whole number above, in x's type."""
    return _rounded("ceil", x)


def trunc(x: Matrix) -> Matrix:
    """The nearest whole number toward zero, in x's type."""
    return _rounded("trunc", x)


def round(x: Matrix, decimals: int = 0) -> Matrix:
    """The nearest multiple of 10^-decimals, in x's type. Halves go to the even side."""
    whole = arguments.matrix(x, "round").dtype not in FLOATS
    if arguments.integer(decimals, "round", "decimals") == 0 or (whole and decimals > 0):
        return _rounded("round", x)
    if whole:  # float32 would lose the last digits
        unit = 10 ** min(-decimals, 10)
        quotient, rest = x // unit, x % unit
        rounded: Matrix = (quotient + (rest + (quotient & 1) > unit // 2)) * unit
        return rounded
    wide, scale = x.astype(FLOAT32), 10.0 ** min(builtins.abs(decimals), 38)
    scaled = _unary("round", wide * scale if decimals > 0 else wide / scale)
    result = elementwise(
        "where", isinf(scaled), x, scaled / scale if decimals > 0 else scaled * scale
    )
    return result.astype(x.dtype)


def square(x: Matrix) -> Matrix:
    """`x * x`. Bools give int32."""
    return x.astype(INT32) if arguments.matrix(x, "square").dtype == BOOL else x * x


def reciprocal(x: Matrix) -> Matrix:
    """`1 / x`."""
    return 1 / arguments.matrix(x, "reciprocal")


def isnan(x: Matrix) -> Matrix:
    """Whether each element is NaN."""
    return arguments.matrix(x, "isnan") != x


def invert(x: Matrix) -> Matrix:
    """`~x`: the opposite of each bool, or of each bit of an integer."""
    return x ^ (True if arguments.matrix(x, "invert").dtype == BOOL else -1)


def logical_not(x: Matrix) -> Matrix:
    """Whether each element is zero."""
    return arguments.matrix(x, "logical_not") == 0


def leaky_relu(x: Matrix, negative_slope: float = 0.01) -> Matrix:
    """x where it is positive, else `negative_slope * x`."""
    slope = arguments.real(negative_slope, "leaky_relu", "negative_slope")
    arguments.floating("leaky_relu", x=arguments.matrix(x, "leaky_relu").layout.spec)
    return elementwise("leaky_relu", x, slope)
