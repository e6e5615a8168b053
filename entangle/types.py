"""Type aliases shared by every layer."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

import jax
import numpy as np

if TYPE_CHECKING:
    import pandas as pd

Array: TypeAlias = jax.Array
#: An array of NumPy or of JAX, in a function that returns the kind that it gets.
ArrayT = TypeVar("ArrayT", np.ndarray, Array)
PyTree: TypeAlias = Any
#: A Python number, or a traced one.
Scalar: TypeAlias = Any
#: `apply_fn(params, inputs) -> logits`, for a batch of inputs.
ApplyFn: TypeAlias = Callable[[PyTree, PyTree], Array]
#: `(inputs, labels)`, with records along the first axis.
Examples: TypeAlias = tuple[PyTree, PyTree]
#: Flax collections: `"params"`, and state such as `"batch_stats"`.
Variables: TypeAlias = dict[str, PyTree]
#: The content of a JSON object.
Json: TypeAlias = dict[str, Any]
PathLike: TypeAlias = str | os.PathLike[str]
#: Records, as a user gives them: a name or a path, a DataFrame, `(inputs, labels)`, or texts.
Source: TypeAlias = Union[PathLike, Sequence[Any], "pd.DataFrame"]
#: Records without their labels, as an outside estimator takes them.
Inputs: TypeAlias = Union[np.ndarray, "pd.DataFrame"]
