"""Running a module with stand-ins for its matrix products, to see what it does around them.

A stand-in returns values of our choosing and notes what it was given. No weight is read and no
matrix multiplied, so a trial is as quick and as exact for a quantized 70B model as for a toy.
"""

import inspect
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from itertools import product
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from blockforge.backend import mx
from blockforge.errors import BlockforgeError
from blockforge.layouts.stored_tensor import EXPERT, StoredTensor, numbered
from blockforge.spec.base import Shape


class NotExpressible(BlockforgeError):
    """What a module does that no spec expresses."""


class NeedsMoreInputs(NotExpressible):
    """The module is no function of one array of tokens."""


class Matrix(NamedTuple):
    """A weight that the module multiplies by, or a stack of them with one for each expert."""

    name: str  # of the parameter, with `{expert}` in it if each expert has its own
    inputs: int
    outputs: int
    experts: int = 0
    bias: str | None = None  # the parameter that the product itself adds
    transposed: bool = False
    is_flat: bool = False  # the experts' matrices lie one below another in a single matrix
    unit_axes: int = 0

    def stored(self, name: str) -> StoredTensor:
        """How its weight or its bias lies among the module's parameters."""
        stored = StoredTensor(numbered(name, self.experts), per_expert=EXPERT in name)
        if name != self.name:
            return stored._replace(axis=-1)
        flat = self.experts * self.is_flat
        return stored._replace(transposed=self.transposed, flat=flat, unit_axes=self.unit_axes)


class Call(NamedTuple):
    """All the rows that went through one matrix, and each row's expert."""

    x: mx.array
    experts: mx.array | None
    result: mx.array


class Trial(NamedTuple):
    x: mx.array  # (tokens, dim)
    result: mx.array  # (tokens, dim_out)
    calls: dict[Matrix, Call]  # in the order of each one's first use


# A stand-in: from a matrix, its input rows and their experts, to the rows of the product.
StandIn = Callable[[Matrix, mx.array, mx.array | None], mx.array]
# The values of the input (for None) or of a product, in a shape (rows, width).
Values = Callable[[Matrix | None, Shape], mx.array]


class Subject(Protocol):
    """A module of either framework. The module itself is never changed."""

    shapes: dict[str, Shape]  # of its float weights; a name with `{expert}` has them stacked
    widths: list[int]  # what its input width may be, the likeliest first

    def run(
        self, x: mx.array, stand_in: StandIn, vectors: Mapping[str, mx.array], training: bool
    ) -> tuple[mx.array, mx.array]:
        """The input and the result as rows, with `vectors` in place of those weights."""


def required_arguments(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
    return [one.name for one in named if one.default is one.empty]


# A weight with more values than this must be a matrix, and is given none.
_MOST_VALUES = 2**21


class Bench:
    """Runs trials of one subject, and keeps track of which of its weights are explained.

    Every weight that is no matrix gets values of ours, so that one which is still 0 or 1 shows.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.vectors = {
            name: 1 + 0.5 * _uniform(name, shape)
            for name, shape in subject.shapes.items()
            if prod(shape) <= _MOST_VALUES
        }
        self.unexplained = dict(subject.shapes)
        self.has_batch_axis, self.dim = True, 0  # the first trial settles both
        self.matrices = list(self._first_trial().calls)
        self.explain(name for one in self.matrices for name in (one.name, one.bias) if name)
        self.vectors = {
            name: self.vectors[name] for name in self.unexplained if name in self.vectors
        }
        self.biases = {one: one.bias for one in self.matrices if one.bias}
        self._find_added_biases()

    def explain(self, names: Iterable[str]) -> None:
        for name in names:
            self.unexplained.pop(name, None)

    def vectors_like(self, *shapes: Shape) -> dict[str, mx.array]:
        """The unexplained weights that have one of these shapes."""
        names = (name for name, shape in self.unexplained.items() if shape in shapes)
        return {name: self.vectors[name] for name in names if name in self.vectors}

    def run(
        self,
        tokens: int,
        values: Values,
        vectors: Mapping[str, mx.array] | None = None,
        training: bool = False,
        added: Mapping[Matrix, mx.array] | None = None,
    ) -> Trial:
        """One call of the module. `added` gives biases that the stand-ins add."""
        seen: dict[Matrix, list[Call]] = {}

        def stand_in(matrix: Matrix, x: mx.array, experts: mx.array | None) -> mx.array:
            if x.shape[-1] != matrix.inputs:
                raise ValueError(f"{matrix.name} takes a width of {matrix.inputs}")
            result = values(matrix, (len(x), matrix.outputs))
            if experts is not None and not matrix.bias:
                # Llama 4 runs every expert on every token, with zeros for those not chosen.
                result = result * x.any(axis=-1, keepdims=True)
            if (bias := (added or {}).get(matrix)) is not None:
                result = result + (bias if experts is None else bias[experts])
            seen.setdefault(matrix, []).append(Call(x, experts, result))
            return result

        x = values(None, (tokens, self.dim))
        if self.has_batch_axis:
            x = x.reshape(2 - tokens % 2, -1, self.dim)
        rows, result = self.subject.run(x, stand_in, self.vectors | dict(vectors or {}), training)
        if any(len(calls) > 1 for matrix, calls in seen.items() if not matrix.experts):
            raise NotExpressible("it does not call each of its layers once")
        return Trial(rows, result, {matrix: _joined(calls) for matrix, calls in seen.items()})

    def _first_trial(self) -> Trial:
        """Find the input's width, and whether it has a batch axis, by trying."""
        errors = []
        for has_batch_axis, dim in product((True, False), dict.fromkeys(self.subject.widths)):
            self.has_batch_axis, self.dim = has_batch_axis, dim
            try:
                return self.run(6, moderate_values())
            except NotExpressible as error:
                errors.append(error)
        raise errors[0] if errors else NotExpressible("it has no matrix of weights")

    def _find_added_biases(self) -> None:
        """A vector is a product's bias if the stand-in can add it in the module's place."""
        for matrix in self.matrices:
            shape = (matrix.experts, matrix.outputs) if matrix.experts else (matrix.outputs,)
            for name, vector in self.vectors_like(shape).items() if not matrix.bias else ():
                without = {name: mx.zeros_like(vector)}
                as_is = self.run(6, moderate_values())
                moved = self.run(6, moderate_values(), without, added={matrix: vector})
                pairs = zip(_observed(as_is), _observed(moved), strict=False)
                if all(a.shape == b.shape and mx.allclose(a, b, 1e-4, 1e-4) for a, b in pairs):
                    self.biases[matrix] = name
                    self.vectors |= without
                    self.explain([name])
                    break


def _observed(trial: Trial) -> list[mx.array]:
    return [trial.result, *(call.x for call in trial.calls.values())]


def _joined(calls: list[Call]) -> Call:
    if len(calls) == 1:
        return calls[0]
    x, experts, results = (mx.concatenate(list(parts)) for parts in zip(*calls, strict=True))
    return Call(x, experts, results)


def are_same(a: mx.array, b: mx.array) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape) and bool(mx.array_equal(a, b))


def group_experts(names: Collection[str]) -> dict[str, tuple[str, int | None]]:
    """For each name, the name with `{expert}` and the number, where a list holds alike modules."""
    lists: dict[str, dict[int, str]] = {}
    for name in names:
        # The number is followed by a layer's name and a weight's, which in a Sequential it is not.
        if match := re.fullmatch(r"((?:[^.]+\.)*?[^.]*?)(\d+)((?:\.[^.]+){2,})", name):
            lists.setdefault(f"{match[1]}{EXPERT}{match[3]}", {})[int(match[2])] = name
    grouped: dict[str, tuple[str, int | None]] = {name: (name, None) for name in names}
    for pattern, members in lists.items():
        if len(members) > 1 and sorted(members) == list(range(len(members))):
            grouped |= {name: (pattern, number) for number, name in members.items()}
    return grouped


def grouped_shapes(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shapes by name, with those of a list of experts stacked."""
    found: dict[str, Shape] = {}
    for name, (pattern, number) in group_experts(shapes).items():
        count = max(found.get(pattern, (0,))[0], number + 1) if number is not None else None
        found[pattern] = shapes[name] if count is None else (count, *shapes[name])
    return found


def split_experts(pattern: str, array: mx.array) -> dict[str, mx.array]:
    """The array under its name, or each expert's part of it under that expert's."""
    names = numbered(pattern, len(array) if array.ndim else 0)
    return {pattern: array} if names == (pattern,) else dict(zip(names, array, strict=True))


@cache
def _pool() -> np.ndarray:
    """Numbers from -1 to 1. The length is prime, so that no two rows of any width are alike."""
    return np.random.default_rng(0).uniform(-1, 1, 65_537).astype(np.float32)


def _uniform(seed: str, shape: Shape) -> mx.array:
    return mx.array(np.resize(np.roll(_pool(), zlib.crc32(seed.encode())), shape))


def _seeded(draw: Callable[[str, Shape], mx.array]) -> Values:
    """Values that differ from call to call, and are the same in each trial."""
    counts: dict[str, int] = {}

    def values(matrix: Matrix | None, shape: Shape) -> mx.array:
        name = matrix.name if matrix else ""
        counts[name] = counts.get(name, 0) + 1
        return draw(f"{name} {counts[name]}", shape)

    return values


def moderate_values() -> Values:
    return _seeded(lambda seed, shape: 3 * _uniform(seed, shape))


def repeated_values() -> Values:
    """The same row for every token, however many there are."""

    def values(matrix: Matrix | None, shape: Shape) -> mx.array:
        return mx.broadcast_to(3 * _uniform(matrix.name if matrix else "", shape[1:]), shape)

    return values


def varied_values(dtype: mx.Dtype = mx.float32, powers: tuple[int, int] = (-6, 8)) -> Values:
    """Values where activations differ most, mixed with tiny and huge ones that meet any clamp.

    In float32, those range between two `powers` of ten.
    """

    def draw(seed: str, shape: Shape) -> mx.array:
        random = np.random.default_rng(zlib.crc32(seed.encode()))
        count = min(prod(shape), len(_pool()))
        if dtype == mx.float32:
            spread = 10 ** random.uniform(*powers, count)
            sizes = np.where(random.random(count) < 0.5, random.uniform(0, 7, count), spread)
        else:
            # No product of these is so near float16's limit that rounding decides an overflow.
            sizes = 8.0 ** random.integers(-1, 5, count)
        values = np.resize(sizes * random.choice([-1, 1], count), shape)
        return mx.array(values.astype(np.float32)).astype(dtype)

    return _seeded(draw)


SCALED_TOKENS = 28


def scaled_values() -> Values:
    """Rows of one size each, from tiny to huge, which show a norm's eps."""

    def draw(seed: str, shape: Shape) -> mx.array:
        sizes = np.resize(np.geomspace(1e-7, 1e6, SCALED_TOKENS), (shape[0], 1))
        return (_uniform(seed, shape) + 0.3) * mx.array(sizes.astype(np.float32))

    return _seeded(draw)
