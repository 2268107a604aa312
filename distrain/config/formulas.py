"""Metrics that follow from others, such as `exp(loss)`. A formula is arithmetic on names: it cannot run code."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from distrain.config.schema import Place, Readable, describe

MAX_LENGTH = 200
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "exp": math.exp,
    "log": math.log,
    "log10": math.log10,
    "sqrt": math.sqrt,
    "abs": abs,
    "min": min,
    "max": max,
}
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
}


def _evaluate(node: ast.AST, value_of: Callable[[str], float]) -> float:
    def of(inner: ast.AST) -> float:
        return _evaluate(inner, value_of)

    match node:
        case ast.Constant(value=str(name)) | ast.Name(id=name):
            return value_of(name)
        case ast.Constant(value=int(number) | float(number)):
            return float(number)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], of(left), of(right))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], of(operand))
        case ast.Call(ast.Name(id=name), arguments, []) if name in _FUNCTIONS:
            arity = 2 if name in ("min", "max") else 1
            if len(arguments) == arity:
                return _apply(_FUNCTIONS[name], *map(of, arguments))
    raise SyntaxError(f"it cannot contain {ast.unparse(node)}")


def _apply(function: Callable[..., float], *values: float) -> float:
    try:
        return math.nan if any(map(math.isnan, values)) else function(*values)
    except (ArithmeticError, ValueError):
        return math.nan


@dataclass(frozen=True)
class Formula(Readable):
    """Arithmetic on the metrics `names`. A name that is not an identifier is written in quotes."""

    KIND = "formula"

    text: str
    names: tuple[str, ...]

    @classmethod
    def read(cls, value: Any, place: Place) -> "Formula":
        if not isinstance(value, str) or len(value) > MAX_LENGTH:
            place.fail(
                f"expected a formula of at most {MAX_LENGTH} characters, such as exp(loss), not {describe(value)}"
            )
        names: dict[str, float] = {}
        try:
            _evaluate(ast.parse(value.strip(), mode="eval").body, lambda name: names.setdefault(name, 0))
        except (SyntaxError, ValueError) as error:
            allowed = f"metrics' names, numbers, + - * / ** and {', '.join(_FUNCTIONS)}"
            place.fail(f"{getattr(error, 'msg', error)}; a formula has {allowed}")
        return cls(value.strip(), tuple(names))

    def as_plain(self) -> str:
        return self.text


def with_derived(means: Mapping[str, float], formulas: Mapping[str, Formula]) -> dict[str, float]:
    """Adds each metric whose ingredients are all there."""
    found = dict(means)
    for name, formula in formulas.items():
        if all(needed in found for needed in formula.names):
            found[name] = _evaluate(ast.parse(formula.text, mode="eval").body, found.__getitem__)
    return found
