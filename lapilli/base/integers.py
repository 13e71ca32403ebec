"""Rounding whole numbers up."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned(count: int, to: int) -> int:
    return ceil_div(count, to) * to


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()
