import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from entangle.numerics import randomness

WORDS = st.integers(0, 2**32 - 1)
SECRET = randomness.key_of(np.arange(8, dtype=np.uint32))


@given(WORDS, WORDS)
def test_two_words_give_the_normal_quantile_of_their_63_bits(high, low):
    chance = (((high % 2**31) << 32) + low + 0.5) / 2**64
    expected = stats.norm.ppf(chance) * (-1 if high >> 31 else 1)
    assert randomness.from_bits(jnp.uint32(high), jnp.uint32(low)) == pytest.approx(
        expected, abs=1e-5
    )


def test_the_quantile_is_right_to_rounding_at_every_depth():
    counts = np.append(np.geomspace(1, 2**63 - 2**12, 100_000), np.linspace(0, 2**63 - 2**12, 9999))
    bits = counts.astype(np.uint64)
    found = jax.jit(randomness.from_bits)((bits >> 32).astype(np.uint32), bits.astype(np.uint32))
    np.testing.assert_allclose(found, stats.norm.ppf((counts // 1 + 0.5) / 2**64), 5e-7, 1e-7)


def test_the_tails_reach_past_what_the_accountant_assumes():
    ends = randomness.from_bits(jnp.array([0, 2**31], jnp.uint32), jnp.zeros(2, jnp.uint32))
    np.testing.assert_allclose(ends, stats.norm.ppf(2.0**-65) * np.array([1, -1]), rtol=1e-5)
    assert stats.norm.cdf(-randomness.REACH) * 2**64 > 100  # So many values lie beyond that.


def test_the_words_are_those_of_jaxs_generator():
    key = jax.random.key(5)
    high, low = randomness._two_words(key, (30, 50))
    np.testing.assert_array_equal(high ^ low, jax.random.bits(key, (30, 50)))


@pytest.mark.parametrize("key", [jax.random.key(3), jax.random.key(3, impl="rbg"), SECRET])
def test_the_noise_is_normal_with_any_kind_of_key(key):
    drawn = np.asarray(jax.jit(randomness.normal, static_argnums=1)(key, (200, 500))).ravel()
    assert stats.kstest(drawn, "norm").pvalue > 0.001
    assert abs(np.corrcoef(drawn[1:], drawn[:-1])[0, 1]) < 0.015


def test_the_cipher_gives_the_test_vector_of_rfc_8439():
    """Section 2.3.2, which is the block with the counter 1."""
    key = np.frombuffer(bytes(range(32)), "<u4")
    nonce = np.frombuffer(bytes.fromhex("000000090000004a00000000"), "<u4")
    block = randomness.blocks(key, nonce, 2)[1]
    assert block[:4].tolist() == [0xE4E7F110, 0x15593BD1, 0x1FDD0F50, 0xC47120A3]
    assert block[-4:].tolist() == [0xD19C12B5, 0xB94E16DE, 0xE883D0CB, 0x4E3C50A2]


def test_every_word_of_a_secret_seed_counts_and_no_two_uses_share_their_bits():
    seeds = np.arange(8, dtype=np.uint32) + np.eye(8, dtype=np.uint32)
    keys = [SECRET, *map(randomness.key_of, seeds), *jax.random.split(SECRET)]
    keys += [jax.random.fold_in(SECRET, number) for number in (0, 1)]
    drawn = [jax.random.bits(key, (8,)) for key in keys]
    words = np.concatenate([*drawn, *(jax.random.key_data(key) for key in keys[-4:])])
    assert len(set(words.tolist())) == len(words)
    assert randomness.secret_seed().nbytes == 32
