import jax
import jax.numpy as jnp
import numpy as np
import pytest

from entangle.models import layers
from entangle.numerics.convolutions import fast_in_loops


@pytest.mark.parametrize(
    ("layout", "images", "kernel", "strides", "padding", "groups"),
    [
        (("NHWC", "HWIO", "NHWC"), (2, 6, 6, 3), (3, 3, 3, 4), (1, 1), "SAME", 1),
        (("NHWC", "HWIO", "NHWC"), (2, 5, 8, 3), (3, 3, 3, 4), (1, 1), "SAME", 1),
        (("NHWC", "HWIO", "NHWC"), (2, 7, 9, 9), (3, 2, 9, 16), (2, 1), "VALID", 1),
        (("NHWC", "HWIO", "NHWC"), (2, 8, 7, 3), (3, 2, 3, 4), (2, 3), "SAME", 1),
        (("NCHW", "OIHW", "NCHW"), (2, 3, 8, 9), (4, 3, 3, 3), (2, 2), "VALID", 1),
        (("NHWC", "HWIO", "NHWC"), (2, 6, 6, 3), (1, 1, 3, 4), (2, 2), ((2, 0), (0, 3)), 1),
        (("NHWC", "HWIO", "NHWC"), (2, 6, 6, 4), (3, 3, 2, 4), (1, 1), "SAME", 2),
    ],
)
def test_values_and_gradients_match_xla(layout, images, kernel, strides, padding, groups):
    @jax.jit
    def loss(images, kernel):
        options = {"dimension_numbers": layout, "feature_group_count": groups}
        result = jax.lax.conv_general_dilated(images, kernel, strides, padding, **options)
        return jnp.sum(jnp.sin(result) * jnp.arange(result.shape[-1]))

    rng = np.random.RandomState(0)
    operands = [rng.normal(size=shape).astype(np.float32) for shape in (images, kernel)]
    ours, xla = (jax.value_and_grad(f, (0, 1)) for f in (fast_in_loops(loss), loss))
    for found, expected in zip(
        *(jax.tree.leaves(jax.jit(f)(*operands)) for f in (ours, xla)), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
    if jax.default_backend() == "cpu":
        assert ("optimization_barrier" in str(jax.make_jaxpr(ours)(*operands))) == (groups == 1)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_cnns_convolution_is_the_plain_one(channels):
    rng, layout = np.random.RandomState(0), ("NHWC", "HWIO", "NHWC")
    operands = rng.randn(2, 5, 6, channels), rng.randn(3, 3, channels, 4), (1, 1), "SAME"
    np.testing.assert_allclose(
        layers.convolve(*operands, dimension_numbers=layout),
        jax.lax.conv_general_dilated(*operands, dimension_numbers=layout),
        atol=1e-5,
    )
