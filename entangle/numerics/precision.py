"""Full precision for what an audit reads.

By default, a GPU rounds the factors of a product to TF32 and a TPU to bfloat16. Training bears
that, but an attack compares small differences between models.
"""

import contextlib
from collections.abc import Iterator

import jax

from entangle.numerics import legacy


@contextlib.contextmanager
def full() -> Iterator[None]:
    """Keeps all bits of float32 in the products that are traced meanwhile. It can decorate too."""
    # A CPU rounds no factors.
    if jax.default_backend() == "cpu" or legacy.for_hash.value:
        yield
        return
    with jax.default_matmul_precision("highest"):
        yield
