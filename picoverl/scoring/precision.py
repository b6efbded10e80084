"""Narrows math-verify's comparison of numbers.

It rounds decimals to 6 places and drops other differences below about 1e-15, so it finds 0.0000003
equal to 0.0000004. Here two numbers must also be equal, or one must be the other rounded.
"""

from decimal import Decimal
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
from math_verify import grader

FLOAT_ERROR = sympy.Rational(1, 10**14)  # relative, as between 0.1 + 0.2 and 0.3
EXACT_DIGITS = 400
_roughly_equal = grader.sympy_numeric_eq
_simplify_alike = grader.sympy_symbolic_eq


def verify(expected: Any, answer: Any) -> bool:
    """Call math-verify, which takes tuples, sets, intervals and equations apart for these two."""
    with mock.patch.multiple(grader, sympy_numeric_eq=_equal, sympy_symbolic_eq=_exactly_alike):
        return bool(grader.verify(expected, answer, timeout_seconds=None))


def _exactly_alike(first: Any, second: Any) -> bool:
    return bool(_simplify_alike(_exact(first), _exact(second)))


def _equal(first: Any, second: Any, places: int, digits: int) -> bool:
    """Return whether two values are equal. If they are not, `_exactly_alike` is asked next."""
    if not _roughly_equal(first, second, places, digits):
        return False
    pair = (first, second)
    if first.is_Matrix:  # its entries have passed through here already
        return True
    if all(grader.is_atomic_or_pct_atomic(value, sympy.Integer) for value in pair):  # 9% is 9
        return True

    exact = [_exact(value) for value in pair]
    decimals = []
    for value, exact_value in zip(pair, exact, strict=True):
        if value.has(sympy.Float) and exact_value.is_Rational:
            decimals.append(exact_value)
    difference = abs(exact[0] - exact[1])
    if not decimals or not difference.is_number:
        return bool(_roughly_equal(exact[0], exact[1], places, EXACT_DIGITS))
    if difference < 1 and difference <= FLOAT_ERROR * abs(decimals[0]):
        return True
    return any(difference < _rounding_error(decimal) for decimal in decimals)


def _exact(value: Any) -> Any:
    """Evaluate an expression, with each decimal as the fraction that it is written as."""
    fractions = {number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}
    return grader.safe_sympy_doit(value.xreplace(fractions))


def _rounding_error(number: Any) -> Any:
    """Return a unit of a decimal's last place, or 0 if it is too short to be taken as rounded."""
    decimal = (Decimal(number.p) / number.q).normalize().as_tuple()
    places = -int(decimal.exponent)
    # Six places leave a number such as 0.000333 only three digits. A smaller one needs five.
    digits_needed = 3 if places <= 6 else 5
    if places < 4 or len(decimal.digits) < digits_needed:
        return 0
    return sympy.Rational(1, 10**places)
