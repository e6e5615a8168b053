import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from entangle.numerics import noise

ours = jax.jit(noise.normal, static_argnums=(1, 2))


@given(st.integers(0, 2**31 - 1), st.sampled_from([(), (7,), (30, 50)]))
def test_the_noise_is_jaxs(seed, shape):
    key = jax.random.fold_in(jax.random.key(seed), 1)
    np.testing.assert_array_equal(ours(key, shape), jax.random.normal(key, shape))


@pytest.mark.parametrize(("kind", "dtype"), [("rbg", "float32"), ("threefry2x32", "float16")])
def test_other_keys_and_types_too(kind, dtype):
    key, dtype = jax.random.key(3, impl=kind), np.dtype(dtype)
    np.testing.assert_array_equal(ours(key, (9,), dtype), jax.random.normal(key, (9,), dtype))
