"""What the server of a federation can read off its clients' updates, its attacks and its report.

For each record it asks whether one client, the record's home, trained on it.
"""

import jax
import jax.numpy as jnp
import optax

from entangle.attacks.base import Attack
from entangle.attacks.combined import Combined, Joint
from entangle.attacks.likelihood_ratio import LiRA
from entangle.attacks.threshold import Threshold
from entangle.engine.stages import HostProcedure, Model
from entangle.models.network import Network, as_floats
from entangle.numerics import losses, precision, trees
from entangle.numerics.example_gradients import ExampleGradients
from entangle.report import wording
from entangle.report.additions import Additions, Section
from entangle.report.wording import Group, Table
from entangle.results import RECORDS, Results
from entangle.types import Array, Examples, PyTree, Variables

#: The group of the ordinary records, as the server can attack them.
SERVER = "server"
_WORDS = Group(
    "the clients' updates",
    "server {}",
    "The server, which sees every update, reaches an AUC of {}.",
    "Whoever collects the parties' updates sees more than the finished model.",
)
#: The signals that are averaged over the rounds, and then those from all rounds together.
BY_ROUND = ("fedmia", "cosine", "unnoised", "local_gain")
SIGNALS = (*BY_ROUND, "span", "unnoised_span")
ATTACKS: dict[str, Attack] = {
    "fedmia": Threshold("fedmia"),
    "span": Threshold("span"),
    **{f"lira_{name}": LiRA(signal=name) for name in SIGNALS},
    "server_joint": Joint(SIGNALS),
    # The server has the final model as well.
    "server_combined": Combined((*SIGNALS, "dent", "misfit", "spread", "shifted")),
}
#: The per-example gradients held at once stay below this many numbers.
_MOST_HELD = 2**24
_TINY = 1e-12
#: `span` holds a square matrix of the features for each client, and is skipped beyond so many.
MOST_FEATURES = 2048
#: Its ridge, as a share of the mean eigenvalue. float32 resolves no less.
_RIDGE = 1e-4


@precision.full()
def observe(
    network: Network,
    variables: Variables,
    updates: PyTree,
    trusted: PyTree,
    pool: Examples,
    homes: Array,
) -> dict[str, Array]:
    """Returns one round's signals for each record of the pool.

    - `cosine` is that between the record's gradient and its home's update.
    - `fedmia` is its normal quantile among the other clients' cosines (Zhu et al. 2025).
    - `unnoised` is the cosine with the part of that update on the `trusted` coordinates.
    - `local_gain` is how far that part lowers the logarithm of the record's loss.

    Args:
        network: The model.
        variables: The global model before the round.
        updates: For each client, the global weights less its own, as it sent them.
        trusted: Booleans like the weights. A server sees which coordinates carry no noise.
        pool: The audited records.
        homes: As from `assign_clients`.
    """
    apply_fn = network.apply_fn(variables)
    params = variables["params"]
    layers = network.vector_layers(params)
    sizes = jax.vmap(optax.tree.norm)(updates) + _TINY
    held = trees.size([layer for name, layer in params.items() if name not in layers])
    pool = jax.tree.map(jnp.asarray, pool)

    def loss(params: PyTree, example: Examples) -> Array:
        return losses.ordinary(apply_fn(params, example[0][None])[0], example[1])

    def at_home(client: Array) -> dict[str, Array]:
        is_other = jnp.arange(len(homes)) != client
        part = jax.tree.map(jnp.multiply, trees.take(updates, client), trusted)
        local = optax.tree.sub(params, part)

        def read(rows: Array) -> dict[str, Array]:
            batch = trees.take(pool, rows)
            each = ExampleGradients.of(loss, params, batch, layers)
            lengths = jnp.sqrt(each.squared_norms()) + _TINY
            cosines = jax.lax.map(each.dots, updates).T / sizes / lengths[:, None]
            gap = cosines[:, client] - cosines.mean(1, where=is_other)
            before, after = (jax.vmap(loss, (None, 0))(each, batch) for each in (params, local))
            return {
                "fedmia": jax.scipy.special.ndtr(gap / (cosines.std(1, where=is_other) + _TINY)),
                "cosine": cosines[:, client],
                "unnoised": each.dots(part) / (optax.tree.norm(part) + _TINY) / lengths,
                "local_gain": jnp.log(before + _TINY) - jnp.log(after + _TINY),
            }

        return trees.in_batches(read, homes[client], min(max(_MOST_HELD // (held + 1), 1), 512))

    by_client = jax.lax.map(at_home, jnp.arange(len(homes)))
    return {name: _by_record(by_client[name], homes, trees.length(pool)) for name in BY_ROUND}


@precision.full()
def scatters(network: Network, updates: PyTree, trusted: PyTree, inputs: Array) -> dict[str, Array]:
    """Returns U Uᵀ for each client's update U of a dense first layer, if the model has one.

    It does so for the whole update, which slight noise hardly blurs, and for its `trusted` part.
    """
    features = inputs[0].size
    if "Dense_0" not in network.vector_layers(trusted) or features > MOST_FEATURES:
        return {}
    whole = updates["Dense_0"]["kernel"]
    parts = {"span": whole, "unnoised_span": whole * trusted["Dense_0"]["kernel"]}
    return {name: u @ u.swapaxes(1, 2) for name, u in parts.items() if u.shape[1] == features}


def span(scatters: Array, inputs: Array, homes: Array) -> Array:
    """Returns how fully each record lies in the span of its home's updates.

    A dense first layer's update is a weighted sum of the client's inputs. With fewer records than
    features, they span a subspace that holds the members, and as a rule no other record.
    """
    flat = as_floats(jnp.asarray(inputs)).reshape(len(inputs), -1)

    def at_home(total: Array, rows: Array) -> Array:
        scaled = total / (jnp.diagonal(total).mean() + _TINY) + _RIDGE * jnp.eye(len(total))
        solved = jnp.linalg.solve(scaled, flat[rows].T)
        return -jnp.log(jnp.abs((flat[rows].T * solved).sum(0)) + _TINY)

    by_client = jax.lax.map(lambda each: at_home(*each), (scatters, homes))
    return _by_record(by_client, homes, len(inputs))


def _by_record(values: Array, homes: Array, records: int) -> Array:
    # The padding goes to a place past the end, and is dropped.
    return jnp.zeros(records).at[jnp.where(homes >= 0, homes, records)].set(values, mode="drop")


class ReadServer(HostProcedure):
    """Takes the server's signals from a federation's result, so that an audit loads no weights."""

    def __call__(self, model: Model) -> PyTree:
        return {name: values[:, None] for name, values in model["server"].items()}


def additions(results: Results) -> Additions:
    """What the server of each federated arm finds, beside the audit of its final model."""
    arms = {name: arm for name, arm in results.measured.items() if SERVER in arm.worst}
    rows = []
    for name, arm in arms.items():
        worst = arm.worst[SERVER]
        proven = arm.privacy.epsilon if arm.privacy else None
        rates = arm.leakage[SERVER]["fedmia"].auc, worst.auc, worst.tpr_at_1_percent
        shares = map(wording.percent, (*rates, arm.worst[RECORDS].auc))
        rows.append([name, "none" if proven is None else f"{proven:.3g}", *shares])
    header = ["FedMIA AUC %", "server AUC %", "server TPR at 1% FPR, %", "final model's AUC %"]
    table = Table(["arm", "proven ε", *header], rows)
    note = (
        "The server sees each client's update in every round. FedMIA compares a client with the "
        "others. The server's worst case also uses shadow federations, the final model, and any "
        "coordinates that carry no noise."
    )
    cautions = []
    if any(a.has(coordinates="chosen") and a.privacy and a.privacy.noise for a in arms.values()):
        cautions.append(
            "Noise on only some coordinates gives no finite ε, since the others are sent as they "
            "are."
        )
    if any("span" not in arm.leakage[SERVER] for arm in arms.values()):
        cautions.append(
            "The server's span attack, often its strongest, runs only on the built-in mlp with at "
            f"most {MOST_FEATURES:,} features. Its figures here may be far too low."
        )
    return Additions(
        groups={SERVER: _WORDS},
        procedures={"federated": "trains the model across several parties, who keep their records"},
        tables=(table,),
        sections=(Section("What does the server learn?", table, note),) if rows else (),
        cautions=tuple(cautions),
    )
