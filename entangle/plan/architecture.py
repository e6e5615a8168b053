"""Builds the network that a config names, and checks that it fits the data."""

import dataclasses
import functools
import math
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.data.limits import require_memory
from entangle.engine.stages import digest
from entangle.errors import UsageError, cause_of
from entangle.models import ALL_MODELS
from entangle.models.family import ADAPTER, Family
from entangle.models.from_nnx import FromNNX
from entangle.models.network import FIXED, Network, split_state
from entangle.models.own import own_module
from entangle.models.pretrained import Checkpoint
from entangle.numerics import trees
from entangle.plan import nnx_checks
from entangle.settings.fields import FIELDS, ModelFields, TrainFields
from entangle.store import fingerprints
from entangle.tasks import Task
from entangle.tasks.base import ModelChoice
from entangle.types import Json, PyTree, Variables

#: Logits can all lie from 0 to 1 by luck, but not for this many draws of the weights.
_DRAWS = 8
#: Allows for rounding, and for the small constant that is often added to keep a log finite.
_SLACK = 1e-3


def refuse_probabilities(network: Network, shapes: PyTree, inputs: np.ndarray) -> None:
    """Raises if the outputs stay from 0 to 1 whatever the weights, in either mode."""
    size = trees.size(shapes)
    require_memory(12 * size, f"Checking {size:,} weights", "Lower the model's size.")

    @jax.jit
    def outputs(variables: Variables, inputs: jax.Array) -> jax.Array:
        training, _ = network.apply_training(*split_state(variables), inputs, jax.random.key(0))
        return jnp.stack([network.apply(variables, inputs).ravel(), training.ravel()])

    rng = np.random.default_rng(0)
    within = np.ones(2, bool)
    seen = np.zeros(2, bool)
    for _ in range(_DRAWS):
        logits = np.asarray(outputs(_draw(rng, shapes), inputs))
        # Random weights can give NaN where real ones never do. That says nothing either way.
        within &= ~((logits < 0) | (logits > 1 + _SLACK)).any(1)
        seen |= (logits > 0).any(1)
        if not within.any():
            return
    if (within & seen).any():
        raise UsageError(
            "The module's outputs are always from 0 to 1, so it seems to end in a softmax or "
            "sigmoid. The loss applies a softmax itself, and the attacks would miss most of the "
            "leak. Remove that last step, so that the module returns logits."
        )


def _draw(rng: np.random.Generator, shapes: PyTree) -> Variables:
    """Large random weights, since the module's own start can be small or zero, and unit state."""

    def weights(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        scale = 3 / math.sqrt(math.prod(leaf.shape[:-1]) or 1)
        return np.asarray(scale * rng.standard_normal(leaf.shape, np.float32), leaf.dtype)

    def state(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.ones(leaf.shape, leaf.dtype)

    return {
        kind: jax.tree.map(weights if kind in ("params", FIXED) else state, leaves)
        for kind, leaves in shapes.items()
    }


def trained(
    module: nn.Module, source: Checkpoint | None, trainable: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """Returns `Network.trainable`. A new head trains in any case."""
    if not isinstance(module, Family):
        return trainable
    head = module.head_prefixes if source else ()
    if module.lora_rank is None:
        if module.lora_targets or module.lora_scale:
            raise UsageError("model.lora_targets and model.lora_scale need a model.lora_rank.")
        return trainable and (*trainable, *head)
    if not source or trainable:
        raise UsageError(
            "model.lora_rank trains adapters on a frozen pretrained model, and nothing else. Set "
            "model.pretrained, and leave model.trainable out."
        )
    if not (module.lora_rank or head):
        raise UsageError("A language model gets no new head, so model.lora_rank must be 1 or more.")
    return ADAPTER, *head


def require_targets(network: Network, shapes: Variables) -> None:
    """Refuses a name in `model.lora_targets` that no adapter answers to."""
    module = cast(Family, network.module)
    names = [module.name_of(path[1:]) for path in flatten_dict(network.to_module(shapes))]
    adapted = {name.partition(ADAPTER)[0] for name in names if ADAPTER in name}
    for target in (module.lora_rank and module.lora_targets) or ():
        if not any(map(module.clone(lora_targets=(target,)).is_adapted, adapted)):
            raise UsageError(
                f"model.lora_targets has {target!r}, which is no dense layer or convolution of the "
                f"backbone. Name layers as PEFT does, such as {module.default_targets[0]!r}."
            )


def divide(
    source: Checkpoint, network: Network, shapes: Variables, is_augmented: bool
) -> tuple[Network, Variables, Variables | None]:
    """Returns the network with its frozen weights, and each model's own shapes and θ₀."""
    module = cast(Family, network.module)
    loaded = source.load(module, network.to_module(shapes))
    # Stored studies of a GPT-2 without adapters list the frozen weights with each model's own.
    if FIXED not in shapes or (source.family == "gpt2" and not module.lora_rank):
        return network, shapes, network.from_module(loaded)
    own = flatten_dict({"params": shapes["params"]})
    start = {path: weight for path, weight in flatten_dict(loaded).items() if path in own}
    frozen = {path: weight for path, weight in flatten_dict(loaded).items() if path not in own}
    is_head_only = all(module.name_of(path[1:]).startswith(module.head_prefixes) for path in own)
    network = dataclasses.replace(
        network, frozen=unflatten_dict(frozen), takes_features=is_head_only and not is_augmented
    )
    return network, unflatten_dict(own), unflatten_dict(start) or None


#: Equal modules get the same network, and so share compiled programs across studies.
_built_in = functools.lru_cache(maxsize=8)(Network)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network that is known to fit the data.

    Attributes:
        shapes: The shapes of its variables.
        identity: What identifies it in the store.
        activations: How many numbers a forward pass makes of one record.
        pretrained: The part of θ₀ that is not drawn afresh.
        source: The pretrained model, if there is one.
    """

    network: Network
    shapes: PyTree
    identity: Json
    activations: int
    pretrained: Variables | None = None
    source: Checkpoint | None = None

    @property
    def weights(self) -> int:
        """How many weights train."""
        return trees.size(self.shapes["params"])


def build(model: ModelFields, task: Task, *, by_name: bool = False) -> Architecture:
    """Builds `model.module`, or if there is none or `by_name` is set, the built-in `model.name`."""
    dataset = task.dataset
    trainable = model.trainable
    classes = task.outputs
    source = None
    identity: Json = {"classes": classes}
    if trainable:
        identity["trainable"] = trainable
    own = "" if by_name else model.module
    if own == "":
        choice = task.model(model)
        options = _options(choice, model)
        source = choice.checkpoint
        module = ALL_MODELS[choice.name](classes=classes, **options)
        network = _built_in(module, trained(module, source, trainable))
        identity |= {"name": choice.name, **options}
    elif model.pretrained:
        raise UsageError("model.module and model.pretrained both name a model. Keep one.")
    else:
        network = Network(own_module(own, classes), trainable)

    def exercise(key: jax.Array, inputs: jax.Array) -> PyTree:
        variables = network.init(key, inputs)
        training = network.apply_training(*split_state(variables), inputs, key)
        return variables, network.apply(variables, inputs), training

    sample = jax.random.key(0), dataset.inputs[:2]
    try:
        shapes, logits, _ = jax.eval_shape(exercise, *sample)
    except Exception as error:  # The module is the user's program, so anything may go wrong in it.
        raise UsageError(
            f"The model fails on a batch of shape {sample[1].shape}: {cause_of(error)}. "
            "It must map a batch of inputs to logits."
        ) from error
    if source:
        require_targets(network, shapes)
    _check(shapes, logits.shape, (*dataset.labels[:2].shape, classes), trainable)
    if own != "":
        code = fingerprints.code_of(network)
        identity["fingerprint"] = fingerprints.of_function(exercise, *sample, code=code)
        identity["gradient"] = fingerprints.of_gradient(network, shapes, *sample)
        refuse_probabilities(network, shapes, dataset.inputs[:8])
    if isinstance(network.module, FromNNX):
        nnx_checks.require_own_start(network.module)
    if isinstance(network.module, FromNNX | nnx.bridge.ToLinen):
        drawn = network.to_module(_draw(np.random.default_rng(0), shapes))
        nnx_checks.require_evaluation(network.module, drawn, dataset.inputs[:8])
    start = None
    activations = _activations(network, shapes, sample[1])
    if source:
        is_augmented = task.can_augment and model.read(TrainFields.augment.path)
        network, shapes, start = divide(source, network, shapes, is_augmented)
        if network.frozen:
            identity |= {"frozen": digest(network.frozen), "features": network.takes_features}
    return Architecture(network, shapes, identity, activations, start, source)


def of(module: nn.Module, task: Task) -> Architecture:
    """Returns that of a built-in module whose fields are all given."""
    network = _built_in(module, None)
    inputs = task.dataset.inputs[:2]
    shapes = jax.eval_shape(network.init, jax.random.key(0), inputs)
    fields = (f.name for f in dataclasses.fields(module) if f.name not in ("parent", "name"))
    identity = {"module": type(module).__name__} | {key: getattr(module, key) for key in fields}
    return Architecture(network, shapes, identity, _activations(network, shapes, inputs))


def _options(choice: ModelChoice, model: ModelFields) -> Json:
    """Adds the config's value for each of the module's fields that the data leaves free."""
    fields = {field.name for field in dataclasses.fields(ALL_MODELS[choice.name])}
    paths = {key: model.prefix + key for key in sorted(fields - choice.options.keys() - {"name"})}
    given = {key: model.read(path) for key, path in paths.items() if path in FIELDS}
    return choice.options | {key: value for key, value in given.items() if value is not None}


def _check(
    shapes: PyTree, actual: tuple[int, ...], expected: tuple[int, ...], only: tuple[str, ...] | None
) -> None:
    if actual != expected:
        raise UsageError(
            f"For two records the model gives outputs of shape {actual}, not {expected}. "
            f"Make it return one logit for each of the {expected[-1]} classes, or for a "
            "regression, one column of predictions."
        )
    paths = [path for kind in ("params", FIXED) for path in trees.named_leaves(shapes.get(kind))]
    for part in only or ():
        if not any(part in path for path in paths):
            raise UsageError(
                f"model.trainable has {part!r}, which matches no weights. "
                f"They are {', '.join(paths[:8])}..."
            )
    if not trees.size(shapes.get("params")):
        raise UsageError("The model has no weights to train. Check model.trainable.")


def _activations(network: Network, shapes: PyTree, inputs: np.ndarray) -> int:
    def made_from(records: int) -> int:
        batch = jax.ShapeDtypeStruct((records, *inputs.shape[1:]), inputs.dtype)
        equations = jax.make_jaxpr(network.apply)(shapes, batch).eqns
        return trees.size([made.aval for step in equations for made in step.outvars])

    return made_from(3) - made_from(2)
