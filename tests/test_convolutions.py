import jax
import jax.numpy as jnp
import numpy as np
import pytest

from entangle.models import layers
from entangle.numerics import winograd
from entangle.numerics.convolutions import fast_in_loops

LAYOUT = ("NHWC", "HWIO", "NHWC")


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
def test_padding_the_channels_changes_nothing(channels):
    rng, layout = np.random.RandomState(0), ("NHWC", "HWIO", "NHWC")
    operands = rng.randn(2, 5, 6, channels), rng.randn(3, 3, channels, 4), (1, 1), "SAME"
    np.testing.assert_allclose(
        layers.convolve(*operands, dimension_numbers=layout),
        jax.lax.conv_general_dilated(*operands, dimension_numbers=layout),
        atol=1e-5,
    )


def draw(*shapes):
    rng = np.random.RandomState(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def convolution(padding="SAME"):
    return lambda images, kernel: jax.lax.conv_general_dilated(
        images, kernel, (1, 1), padding, dimension_numbers=LAYOUT, precision="highest"
    )


def with_gradients(function):
    def run(images, kernel):
        result, pull_back = jax.vjp(function, images, kernel)
        cotangent = np.sin(np.arange(result.size)).reshape(result.shape)
        return result, *pull_back(jnp.asarray(cotangent, result.dtype))

    return run


def assert_rewriting_only_rounds(transform, function, *operands, share=1e-5):
    ours, xla = (jax.jit(transform(f))(*operands) for f in (fast_in_loops(function), function))
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(xla), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert np.abs(np.float32(found - expected)).max() <= share * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("images", "outputs", "padding"),
    [
        ((8, 8, 8, 16), 32, "SAME"),
        ((13, 15, 18, 24), 16, "SAME"),  # Several blocks, of which the last is short.
        ((8, 7, 10, 16), 17, "VALID"),
        ((16, 3, 5, 16), 16, ((0, 3), (4, 1))),
    ],
)
def test_winograd_only_rounds(images, outputs, padding):
    operands = draw(images, (3, 3, images[3], outputs))
    assert winograd.suits(*operands)
    assert_rewriting_only_rounds(with_gradients, convolution(padding), *operands)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("images", "kernel", "padding"),
    [
        ((2, 8, 8, 3), (2, 2, 3, 12), "VALID"),
        ((2, 5, 9, 1), (3, 7, 1, 4), ((0, 2), (5, 1))),
        ((2, 1, 1, 7), (1, 1, 7, 2), "SAME"),
    ],
)
def test_shared_patches_only_round(images, kernel, padding):
    assert_rewriting_only_rounds(with_gradients, convolution(padding), *draw(images, kernel))


@pytest.mark.slow
def test_winograd_keeps_bfloat16():
    operands = [jnp.asarray(x, jnp.bfloat16) for x in draw((8, 8, 8, 16), (3, 3, 16, 16))]
    assert_rewriting_only_rounds(with_gradients, convolution(), *operands, share=2**-7)


def test_winograd_keeps_the_images_of_a_block_apart():
    images, kernel = draw((8, 8, 8, 16), (3, 3, 16, 16))
    spoiled = images.copy()
    spoiled[3] = np.nan
    convolve = jax.jit(fast_in_loops(convolution()))
    np.testing.assert_array_equal(
        *(np.delete(convolve(x, kernel), 3, 0) for x in (images, spoiled))
    )


def by_model(loss):
    return lambda kernels, images: jax.vmap(jax.grad(loss), (0, None))(
        jax.tree.map(lambda kernel: jnp.stack([kernel, -kernel]), kernels), images
    )


def by_example(loss):
    return lambda kernels, images: jax.vmap(jax.grad(loss), (None, 0))(kernels, images[:, None])


def twice(loss):
    return jax.grad(lambda *given: sum(jnp.sum(g**2) for g in jax.grad(loss)(*given)))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [by_model, by_example, twice])
def test_a_pooled_network_keeps_its_gradients(transform):
    def loss(kernels, images):
        for kernel in kernels:
            images = layers.halve(jnp.tanh(convolution()(images, kernel / 10)))
        return jnp.sum(images**2)

    images, *kernels = draw((8, 10, 10, 3), (3, 3, 3, 16), (3, 3, 16, 16))
    assert_rewriting_only_rounds(transform, loss, kernels, images)


def test_pooling_has_no_barrier_outside_the_rewrite():
    images = jnp.ones((1, 2, 2, 1))
    fast_in_loops(layers.halve)(images)
    assert "barrier" not in str(jax.make_jaxpr(lambda x: layers.halve(x))(images))


def test_images_are_not_padded_for_onnx():
    def block(images, kernel):
        return layers.halve(
            layers.convolve(images, kernel, (1, 1), "SAME", dimension_numbers=LAYOUT)
        )

    before = layers.pads_channels.set(False)
    try:
        traced = jax.make_jaxpr(fast_in_loops(block))(*draw((1, 8, 8, 3), (3, 3, 3, 32)))
    finally:
        layers.pads_channels.reset(before)
    assert "pad[" not in str(traced)
    assert "barrier" not in str(traced)
