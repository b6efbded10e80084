"""A real model learns from a larger one, by on-policy distillation."""

import pytest
from real_runs import train

pytestmark = pytest.mark.slow


def test_distillation_lowers_the_kl_on_unseen_prompts(tmp_path):
    kl = train(1, tmp_path, "--recipe distill").series("val-aux/questions/teacher_kl/mean@4")
    assert kl[-1] <= 0.75 * kl[0]
