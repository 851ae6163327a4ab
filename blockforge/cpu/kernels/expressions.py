"""Elementwise arithmetic as a graph: the kernels' stand-in for the functions of `mlx.core`.

A formula that is called with this module and with `Expression`s leaves a graph of a few
instructions, which `elementwise` compiles. Each node also knows how to pass a gradient back.
"""

from collections.abc import Callable
from functools import reduce
from math import log, pi, sqrt
from operator import add
from typing import Any

Pullback = Callable[["Expression"], "Expression"]


class Expression:
    def __init__(self, instruction: str, *operands: Any) -> None:
        self.instruction, self.operands = instruction, operands
        self.pullbacks: list[tuple[Any, Pullback]] = []

    def passing_back(self, *pullbacks: tuple[Any, Pullback]) -> "Expression":
        self.pullbacks = list(pullbacks)
        return self

    def __add__(self, other: Any) -> "Expression":
        result = Expression("fadd", self, other)
        return result.passing_back((self, lambda g: g), (other, lambda g: g))

    def __mul__(self, other: Any) -> "Expression":
        result = Expression("fmul", self, other)
        return result.passing_back((self, lambda g: g * other), (other, lambda g: g * self))

    def __truediv__(self, other: Any) -> "Expression":
        return _divide(self, other)

    def __rtruediv__(self, other: Any) -> "Expression":
        return _divide(other, self)

    def __neg__(self) -> "Expression":
        return self * -1

    def __sub__(self, other: Any) -> "Expression":
        return self.__add__(-other)

    def __rsub__(self, other: Any) -> "Expression":
        return (-self).__add__(other)

    __radd__, __rmul__ = __add__, __mul__


def gradient(output: Any, cotangent: Expression, variable: Expression) -> Expression | None:
    """The cotangent of `variable`, given that of `output`."""
    if output is variable:
        return cotangent
    paths = getattr(output, "pullbacks", [])  # a constant has none
    terms = [term for to, pull in paths if (term := gradient(to, pull(cotangent), variable))]
    return reduce(add, terms) if terms else None


def _divide(a: Any, b: Any) -> Expression:
    y = Expression("fdiv", a, b)
    return y.passing_back((a, lambda g: g / b), (b, lambda g: -g * y / b))


def _extreme(name: str, a: Any, b: Any, a_wins_if_less: tuple[Any, Any]) -> Expression:
    # At a tie the gradient goes to b, as in MLX.
    return Expression(name, a, b).passing_back(
        (a, lambda g: Expression("if_less", *a_wins_if_less, g, 0)),
        (b, lambda g: Expression("if_less", *a_wins_if_less, 0, g)),
    )


def maximum(a: Any, b: Any) -> Expression:
    return _extreme("maximum", a, b, (b, a))


def minimum(a: Any, b: Any) -> Expression:
    return _extreme("minimum", a, b, (a, b))


def _clip(x: Expression, low: float, high: float) -> Expression:
    x = Expression("if_less", x, low, low, x)  # NaN is not less, so it stays
    return Expression("if_less", high, x, high, x)


def _polynomial(x: Expression, *coefficients: float) -> Any:
    """Highest power first."""
    return reduce(lambda value, coefficient: x * value + coefficient, coefficients)  # type: ignore


def _exp_parts(x: Expression) -> tuple[Expression, Expression]:
    """`scale` and `excess`, where exp(x) = scale * (1 + excess) and scale is a power of two."""
    x = _clip(x, -88, 89)  # these ends give a scale of 0 and of inf
    # Adding this rounds to a whole number, and leaves the biased exponent in the low bits.
    rounder = 1.5 * 2**23 + 127
    shifted = x * (1 / log(2)) + rounder
    power = shifted - rounder
    log2_head = 355 / 512  # so few bits that power * log2_head is exact
    rest = x - power * log2_head - power * (log(2) - log2_head)
    series = _polynomial(rest, 1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2)
    return Expression("as_exponent", shifted), series * (rest * rest) + rest


def exp(x: Expression) -> Expression:
    scale, excess = _exp_parts(x)
    y = scale * (excess + 1)
    return y.passing_back((x, lambda g: g * y))


def sigmoid(x: Expression) -> Expression:
    y = 1 / (1 + exp(-x))
    return y.passing_back((x, lambda g: g * (y * (1 - y))))


def tanh(x: Expression) -> Expression:
    scale, excess = _exp_parts(2 * _clip(x, -10, 10))
    exp_minus_one = scale * excess + (scale - 1)
    y = exp_minus_one / (exp_minus_one + 2)
    return y.passing_back((x, lambda g: g * (1 - y * y)))


# A minimax fit of erf(x) = tanh(x * P(x**2)) up to x = 4, to a relative error of 1e-7.
_ERF = (1.41893398e-7, -5.66902229e-6, 8.76398327e-5, -6.19789477e-4, -1.91827035e-4, 0.102769055)


def erf(x: Expression) -> Expression:
    inside = _clip(x, -4.5, 4.5)
    y = tanh(inside * _polynomial(inside * inside, *_ERF, 1.12837927))
    return y.passing_back((x, lambda g: g * (2 / sqrt(pi) * exp(-x * x))))
