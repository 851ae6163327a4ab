"""The formulas of the table: `=hidden_size * 4` is a number worked out from a model's config."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from blockforge.errors import BlockforgeError, shown

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.Not: lambda value: not _truth(value),
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": int,
    "len": len,
    "round": round,
    "round_up": lambda width, multiple: -(-width // multiple) * multiple,
    "at_layer": lambda value, layer: value[layer] if isinstance(value, list) else value,
    "get": lambda mapping, key, default: dict.get(mapping or {}, key, default),
    "numbers": lambda value: [
        int(n) for n in (value.split(",") if isinstance(value, str) else value)
    ],
    "starts_with": str.startswith,
    "remove_prefix": str.removeprefix,
}


class ConfigValues:
    """The values that formulas read: a config's fields, their defaults, and the layer's number."""

    def __init__(
        self, config: Mapping[str, Any], family: Mapping[str, Any], layer: int = 0
    ) -> None:
        self._config, self._layer = config, layer
        self._defaults, self._aliases = family["defaults"], family.get("aliases", {})

    def __getitem__(self, name: str) -> Any:
        if name == "layer":
            return self._layer
        default = self._defaults[name]
        for key in self._names_of(name):
            if key in self._config:
                return self._config[key]
        return self.resolve(default)

    def states(self, formula: Any) -> bool:
        """Whether the config gives any of the fields that a formula reads."""
        return any(
            key in self._config or self.states(self._defaults.get(name))
            for name in fields_in(formula)
            for key in self._names_of(name)
        )

    def resolve(self, value: Any, convert: Callable[[Any], Any] = lambda result: result) -> Any:
        """The result of a formula. Any other value is returned as it is."""
        if not _is_formula(value):
            return value
        try:
            return convert(self._evaluate(_parsed(value)))
        except BlockforgeError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError):
            raise BlockforgeError(f"cannot work out `{value[1:]}`{self.inputs(value)}") from None

    def holds(self, condition: Any) -> bool:
        return bool(self.resolve(condition, _truth))

    def required(self, value: Any) -> Any:
        """Resolve every formula in a mapping. None is an error: a spec would use its default."""
        if isinstance(value, Mapping):
            return {key: self.required(item) for key, item in value.items() if item is not None}
        if (result := self.resolve(value)) is None:
            raise BlockforgeError(f"the config gives no value for `{value[1:]}`")
        return result

    def inputs(self, value: Any) -> str:
        """The fields that a formula reads, with their values, as the end of an error message."""
        nodes = ast.walk(_parsed(value)) if _is_formula(value) else ()
        names = dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name))
        read = [f"{name}: {shown(self[name])}" for name in names if name in self._defaults]
        return f" (the config has {', '.join(read)})" if read else ""

    def _names_of(self, field: str) -> list[str]:
        return [*as_list(self._aliases.get(field, [])), field]

    def _evaluate(self, node: ast.expr) -> Any:
        value = self._evaluate
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self[name]
            case ast.List(items):
                return [value(item) for item in items]
            case ast.Subscript(items, index):
                return value(items)[value(index)]
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name](*map(value, arguments))
            case ast.IfExp(test, then, otherwise):
                return value(then if _truth(value(test)) else otherwise)
            case ast.BoolOp(op, [*first, last]):
                stop_on = isinstance(op, ast.Or)
                for operand in first:
                    if _truth(result := value(operand)) == stop_on:
                        return result
                return value(last)
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](value(operand))
            case ast.BinOp(left, op, right):
                # Adding 0 raises for a string or a list, which `*` would otherwise repeat.
                return _OPERATORS[type(op)](value(left) + 0, value(right) + 0)
            case ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](value(left), value(right))
        raise NotImplementedError(ast.unparse(node))


def fields_in(value: Any) -> set[str]:
    """The fields that the formulas in a value of the table read. A nested one is `field.key`."""
    if isinstance(value, Mapping):  # a null removes its key, which may be a condition
        value = [pair for pair in value.items() if pair[1] is not None]
    if isinstance(value, list | tuple):
        return {name for item in value for name in fields_in(item)}
    found = set()
    for node in ast.walk(_parsed(value)) if _is_formula(value) else ():
        match node:
            case ast.Name(name) if name not in _FUNCTIONS and name != "layer":
                found.add(name)
            case ast.Call(ast.Name("get"), [ast.Name(name), ast.Constant(str(key)), _]):
                found.add(f"{name}.{key}")
    return found


def _is_formula(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("=")


@cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula[1:], mode="eval").body


def _truth(value: Any) -> bool:
    if isinstance(value, str):  # Python would take the string "false" for true
        raise TypeError(value)
    return bool(value)


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
