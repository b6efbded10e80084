"""Maths answers are compared at the scale of their numbers."""

import pytest

from picoverl.scoring import answers

pytest.importorskip("math_verify")

DIFFERENT = [
    ("0.0000004", "0.0000003"),
    ("0.0000004", "0"),
    ("-0.0000003", "0.0000003"),
    ("0.000001", "0.0000014"),
    ("0.000012", "0.0000123"),
    ("1.0000001", "1"),
    ("1.2500001", "1.25"),
    ("0.1234561", "0.1234562"),
    ("0.3333331", r"\frac13"),
    ("0.33", r"\frac13"),
    ("4e-7", "3e-7"),
    ("1.23e-7", "1.234e-7"),
    ("4E-30", "3E-30"),
    (r"4\times10^{-7}", "0.0000003"),
    (r"4\times10^{-20}", r"3\times10^{-20}"),
    (r"6.6\times10^{-34}", r"1.6\times10^{-19}"),
    (r"2^{-100}", r"2^{-101}"),
    (r"\frac{1}{3000000}", "0.0000004"),
    (r"\frac{1}{10^{20}}", r"\frac{1}{10^{21}}"),
    (r"10^{-20}\pi", r"10^{-20}\sqrt2"),
    (r"4\times10^{-20}x", r"3\times10^{-20}x"),
    ("x=0.0000004", "x=0.0000003"),
    ("x<0.0000004", "x<0.0000003"),
    ("(1, 2, 0.0000004)", "(1, 2, 0.0000003)"),
    (r"\{1, 0.0000004\}", r"\{0.0000003, 1\}"),
    ("[0.0000004, 1)", "[0.0000003, 1)"),
    (r"\begin{pmatrix}1\\0.0000004\end{pmatrix}", r"\begin{pmatrix}1\\0.0000003\end{pmatrix}"),
    ("1+0.0000004i", "1+0.0000003i"),
    ("123456789012345678901", "123456789012345678902"),
    ("123456789012345678901.0", "123456789012345678902"),
    ("1e20", "100000000000000000001"),
    (r"1.0\times10^{20}", "100000000000000000001"),
    (r"6.02\times10^{23}", r"6.03\times10^{23}"),
]
EQUAL = [
    ("0.00000030", "0.0000003"),
    ("3e-7", "0.0000003"),
    ("3E-07", r"3\times10^{-7}"),
    ("2.5e3", "2500"),
    ("2e-1", "-1 + 2e"),
    (r"1.6\times10^{-19}", r"16\times10^{-20}"),
    (r"6.02\times10^{23}", "602000000000000000000000"),
    (r"\frac{1}{2500000}", "0.0000004"),
    ("0.333333", r"\frac13"),
    ("0.333333", "0.33333333"),
    ("0.666667", r"\frac23"),
    ("0.66666666", r"\frac23"),
    ("0.57735", r"\frac{1}{\sqrt3}"),
    ("3.141593", r"\pi"),
    ("0.000333", r"\frac{1}{3000}"),
    ("0.30000000000000004", "0.3"),
    ("0.0", "0"),
    ("0.1x+0.2x", "0.3x"),
    (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2"),
    ("(0.333333, 0.0000003, 1)", r"(\frac13, 3\times10^{-7}, 1)"),
    (r"\{0.333333, 2\}", r"\{2, \frac13\}"),
    (r"\begin{pmatrix}1\\0.333333\end{pmatrix}", r"\begin{pmatrix}1\\\frac13\end{pmatrix}"),
    ("123456789012345678901.0", "123456789012345678901"),
]


def is_right(answer, truth):
    return answers.are_equal(truth, answers.final_answer(rf"\boxed{{{answer}}}"))


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_numbers_that_differ_are_wrong_at_any_scale(first, second):
    assert not is_right(first, second) and not is_right(second, first)


@pytest.mark.parametrize(("first", "second"), EQUAL)
def test_other_forms_and_roundings_are_right(first, second):
    assert is_right(first, second) and is_right(second, first)


@pytest.mark.parametrize("response", ["Answer: 3e-7", "So it is 3e-7.", "It is 0.0000003"])
def test_a_small_number_needs_no_box(response):
    answer = answers.final_answer(response)
    assert [answers.are_equal(truth, answer) for truth in (3e-7, 4e-7, 3)] == [True, False, False]
