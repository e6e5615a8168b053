"""Describes a model's Flax module as data, and builds it again."""

import dataclasses
from typing import Any, Self

import flax.linen as nn
import jax
import numpy as np

from entangle.components.labels import is_plain, recorded
from entangle.data.forms.base import Form
from entangle.errors import UsageError, choose, running_users_code
from entangle.models import ALL_MODELS
from entangle.models.network import Network, sample_inputs
from entangle.numerics import trees
from entangle.release import own_code
from entangle.settings.arms import ArmSettings
from entangle.settings.fields import ModelFields
from entangle.study.architecture import own_module
from entangle.types import Variables

_SAMPLE_OUTPUTS = 16
#: How far those outputs may move, as a share of the largest. Devices round differently.
_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True)
class ModuleDescription:
    """One of our models with its fields, or the name of a user's own.

    Attributes:
        name: A key of `ALL_MODELS`, or for a user's module, its class or its `package:name`.
        options: The fields of a built-in model. A user's module has None.
        trainable: As in `Network`.
        sample_outputs: What a user's module gives for `sample_inputs`. They tell it from another
            module whose weights have the same shapes.
    """

    name: str
    options: dict[str, Any] | None = None
    trainable: tuple[str, ...] | None = None
    sample_outputs: tuple[float, ...] = ()

    @classmethod
    def of(cls, network: Network, settings: ArmSettings, variables: Variables, form: Form) -> Self:
        """Describes the network that an arm with these settings trained."""
        module, names = network.module, {kind: name for name, kind in ALL_MODELS.items()}
        fields = (f.name for f in dataclasses.fields(module) if f.name not in ("parent", "name"))
        options = {name: getattr(module, name) for name in fields}
        if type(module) in names and all(map(is_plain, options.values())):
            return cls(names[type(module)], recorded(options), network.trainable)
        given = settings.keywords.get("module", settings.shared.values[ModelFields.module.path])
        name = given if isinstance(given, str) and given else type(module).__name__
        outputs = _sample_outputs(network, variables, form).tolist()
        return cls(name, None, network.trainable, tuple(outputs))

    def network(self, given: Any, outputs: int) -> Network:
        """Builds the network, from the caller's module if there is one."""
        if given is None and self.options is not None:
            options = {k: tuple(v) if isinstance(v, list) else v for k, v in self.options.items()}
            with running_users_code(f"Building the model {self.name}", "Upgrade Entangle."):
                given = choose("model", self.name, ALL_MODELS)(**options)
        if given is None and (given := own_code.already_imported(self.name, nn.Module)) is None:
            named = self.name if ":" in self.name else f"PACKAGE:{self.name}"
            raise UsageError(
                f"This model was made with the module {self.name}, and Entangle never imports code "
                f"that a folder names. If you trust that code, pass --module={named}, or in "
                "Python, entangle.load(folder, module=...)."
            )
        return Network(own_module(own_code.imported(given), outputs), self.trainable)

    def check(self, network: Network, variables: Variables, form: Form) -> None:
        """Raises unless the variables are those of this network, on inputs of this form."""
        what = f"The module {type(network.module).__name__}, on records of shape {form.shape},"
        remedy = "Use the module, its settings and the kind of records that made this model."
        with running_users_code(what, remedy):
            inputs = sample_inputs(form.shape, form.dtype)
            shapes = jax.eval_shape(network.init, jax.random.key(0), inputs)
        try:
            trees.check_alike(shapes, variables, "")
        except UsageError as error:
            cause = str(error).partition(": ")[2].partition(". ")[0]
            raise UsageError(f"{what} does not fit the stored weights: {cause}. {remedy}") from None
        if self.sample_outputs:
            found, scale = (
                _sample_outputs(network, variables, form),
                max(map(abs, self.sample_outputs)),
            )
            if not np.allclose(found, self.sample_outputs, rtol=0, atol=_TOLERANCE * scale):
                raise UsageError(f"{what} gives other outputs than {self.name} did. {remedy}")


def _sample_outputs(network: Network, variables: Variables, form: Form) -> np.ndarray:
    outputs = jax.jit(network.apply)(variables, sample_inputs(form.shape, form.dtype))
    return np.nan_to_num(outputs).ravel()[:_SAMPLE_OUTPUTS]
