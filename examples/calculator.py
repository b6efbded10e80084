"""A calculator tool. It evaluates the parsed expression itself, and never runs it as Python."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculate(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, + - * / and brackets, such as (48 + 24) / 3.
    """
    if len(expression) > 200:
        raise ValueError("the expression is over 200 characters long")
    value = _value_of(ast.parse(expression.strip(), mode="eval").body)
    if value.denominator == 1:
        return str(value.numerator)
    return f"{float(value):.10g}"


def _value_of(node: Any) -> Fraction:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value_of(node.left), _value_of(node.right))
    if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value_of(node.operand))
    raise ValueError("only numbers, + - * / and brackets are allowed")
