"""Spread experts equal one process with each of transformers' ways of computing them."""

import pytest

from support.experts import mixture, next_token, spread
from support.pool import pooled
from support.training import parity


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["eager", "batched_mm", "grouped_mm"])
@pooled(ranks=2)
def test_the_models_own_kernels_compute(kernels):
    engine = parity(mixture(experts_implementation=kernels), spread(2, 2), next_token, steps=2)
    assert engine.module.config._experts_implementation == kernels
