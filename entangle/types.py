"""Type aliases shared by every layer."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

Array: TypeAlias = jax.Array
PyTree: TypeAlias = Any
#: A Python number, or a traced one.
Scalar: TypeAlias = Any
#: `apply_fn(params, inputs) -> logits`, for a batch of inputs.
ApplyFn: TypeAlias = Callable[[PyTree, Any], Array]
#: `(inputs, labels)`, with records along the first axis.
Examples: TypeAlias = tuple[Any, Any]
#: Flax collections: `"params"`, and state such as `"batch_stats"`.
Variables: TypeAlias = dict[str, PyTree]
