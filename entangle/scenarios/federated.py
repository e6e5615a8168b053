"""Federated learning: clients train on their own records, and a server averages their updates."""

import math
from typing import Annotated, cast

import jax
import jax.numpy as jnp
import optax

from entangle import masks
from entangle.components import AMOUNT, COUNT, POSITIVE, Component, Rule, Trait, one_of
from entangle.defenses import accounting
from entangle.engine.stages import Data, Epochs, Loop, Model, Stage
from entangle.engine.train import train
from entangle.errors import UsageError
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.numerics.randomness import normal
from entangle.plan.arm import Arm, Method, Observer
from entangle.plan.base_model import BaseModel
from entangle.procedures import Training
from entangle.results import Guarantee
from entangle.scenarios import federated_server
from entangle.settings.arms import ArmSettings
from entangle.tasks.readings import querying
from entangle.types import Array, PyTree, Variables

#: By label, each client gets this many stretches of the sorted records (McMahan et al. 2017).
SHARDS = 2
_LOCAL_EPOCHS = 2


def assign_clients(data: Data, clients: int) -> Array:
    """Returns `[clients, most rows]`: each client's rows of the pool, padded with -1.

    They are the same for every model, and so say nothing about who is a member. People are dealt
    out whole. Without people, each client gets few of the classes.
    """
    key = jax.random.key(0)
    records = trees.length(data.pool)
    if data.people is not None:
        people = jax.random.permutation(key, jnp.asarray(data.people))
        # Dealt in order of size, no client gets more than one person's rows above its share.
        by_size = _padded(people[jnp.argsort((people < 0).sum(1))], clients)
        rows = by_size.reshape(-1, clients, people.shape[1]).swapaxes(0, 1).reshape(clients, -1)
        return -jnp.sort(-rows, axis=1)[:, : records // clients + people.shape[1]]
    tie_key, deal_key = jax.random.split(key)
    order = jnp.lexsort([jax.random.permutation(tie_key, records), jnp.asarray(data.pool[1])])
    # Filled column by column, the shards differ in size by one at most.
    is_real = _padded(jnp.arange(records), SHARDS * clients).reshape(-1, SHARDS * clients).T >= 0
    shards = jnp.where(is_real, order[is_real.ravel().cumsum().reshape(is_real.shape) - 1], -1)
    return jax.random.permutation(deal_key, shards).reshape(clients, -1)


def local_rows(key: Array, home: Array, is_member: Array, count: int) -> Array:
    """Draws `count` of one client's members, and repeats some only if it has fewer.

    All clients must take as many steps to train side by side. One with no member gets only -1.
    """
    has = (home >= 0) & is_member[home]
    shuffled = jnp.where(has, home, -1)[jnp.argsort(jax.random.uniform(key, home.shape) - has)]
    return shuffled[jnp.arange(count) % jnp.maximum(has.sum(), 1)]


def _padded(rows: Array, multiple: int) -> Array:
    widths = [(0, -len(rows) % multiple), *((0, 0) for _ in rows.shape[1:])]
    return jnp.pad(rows, widths, constant_values=-1)


_CLIENTS = Rule(int, "a whole number, 3 or more", lambda n: n >= 3)


class Federation(Component):
    """The settings of an arm with the procedure `"federated"`.

    Attributes:
        clients: How many there are. All take part in every round.
        rounds: How often they train and are averaged. The arm's `epochs` are those of one round.
        noise: What each client adds to its update before it sends it, as a multiple of `clip`. If
            it is not given, nothing is clipped either.
        clip: The largest norm that the noised part of an update may have.
        coordinates: Whether `"all"` are clipped and noised, or only the `"chosen"` ones: the arm's
            `rate` of them, by its `score` of a model that trained on all members in one place.
        delta: The δ of the guarantee.
    """

    requires = (Trait.ONE_TARGET,)

    clients: Annotated[int, _CLIENTS] = 10
    rounds: Annotated[int, COUNT] = 20
    noise: Annotated[float | None, AMOUNT] = None
    clip: Annotated[float, POSITIVE] = 1.0
    coordinates: Annotated[str, one_of("all", "chosen")] = "all"
    delta: Annotated[float, Rule(float, "between 0 and 1", lambda x: 0 < x < 1)] = 1e-5

    def ignored_settings(self) -> tuple[str, ...]:
        return ("clip", "coordinates", "delta") if self.noise is None else ()

    def guarantee(self) -> Guarantee | None:
        """The privacy of one client's data against the server, and so against all others too."""
        if self.noise is None:
            return None
        epsilon = None
        if self.noise and self.coordinates == "all":
            # Other data can turn an update around, which moves it by twice the clipping norm.
            # The ε is that of the protocol, with ideal noise, which this only simulates.
            epsilon = accounting.epsilon(
                self.noise / 2, self.delta, 1.0, self.rounds, reach=math.inf
            )
        return Guarantee(epsilon, self.delta, self.noise, 1.0, self.rounds, "training", "client")

    def sent(self, key: Array, update: PyTree, noised: PyTree) -> PyTree:
        """Returns one client's update, clipped and noised where `noised` marks it."""
        if self.noise is None:
            return update
        norm = optax.tree.norm(jax.tree.map(jnp.multiply, update, noised))
        clipped = optax.tree.scale(self.clip / jnp.maximum(norm, self.clip), update)
        draw = optax.tree.random_like(key, update, normal)
        private = optax.tree.add_scale(clipped, self.noise * self.clip, draw)
        return jax.tree.map(jnp.where, noised, private, update)


class Federate(Training):
    """Trains from θ₀ in rounds, and keeps the mean of what the server saw under `"server"`.

    Attributes:
        recipe: How a client trains in one round. Its learning rate falls over the rounds.
        count: With a ranking, how many of its highest coordinates are noised.
    """

    federation: Federation
    count: int | None = None

    def loop(
        self, key: Array, network: Network, data: Data, initial: Model, ranking: PyTree = None
    ) -> Loop:
        federation = self.federation
        start = initial["variables"]
        homes = assign_clients(data, federation.clients)
        records = trees.length(data.pool)
        pool = jax.tree.map(jnp.asarray, data.pool)
        is_member = jnp.zeros(records, bool).at[data.member_rows].set(True)
        share = -(-len(data.member_rows) // federation.clients)

        def begin() -> PyTree:
            noised = optax.tree.ones_like(start["params"], bool)
            if ranking is not None:
                noised = masks.top_count(ranking, cast(int, self.count))
            idle = jax.tree.map(lambda w: jnp.zeros((len(homes), *w.shape)), start["params"])
            seen = {name: jnp.zeros(records) for name in federated_server.BY_ROUND}
            return start, noised, (seen, federated_server.scatters(network, idle, noised, pool[0]))

        def run_round(index: Array, state: PyTree) -> PyTree:
            variables, noised, seen = state
            recipe = self.recipe.replace(cuts=())
            if recipe.learning_rate is not None:
                recipe = recipe.replace(learning_rate=self.recipe.rate_at(index, federation.rounds))

            def of_client(key: Array, home: Array) -> tuple[PyTree, Variables]:
                rows_key, train_key, noise_key = jax.random.split(key, 3)
                rows = local_rows(rows_key, home, is_member, share)
                own = trees.take(pool, rows)
                trained = train(train_key, network, recipe, variables, own, own)
                trained = optax.tree.where(rows[0] >= 0, trained, variables)
                update = optax.tree.sub(variables["params"], trained["params"])
                return federation.sent(noise_key, update, noised), trained.get("batch_stats")

            keys = jax.random.split(jax.random.fold_in(key, index), federation.clients)
            updates, statistics = jax.vmap(of_client)(keys, homes)
            trusted = noised if ranking is None else jax.tree.map(jnp.logical_not, noised)
            observed = (
                federated_server.observe(network, variables, updates, trusted, pool, homes),
                federated_server.scatters(network, updates, trusted, pool[0]),
            )
            step, statistics = jax.tree.map(lambda leaf: leaf.mean(0), (updates, statistics))
            averaged = {**variables, "params": optax.tree.sub(variables["params"], step)}
            averaged |= {"batch_stats": statistics} if statistics else {}
            return averaged, noised, optax.tree.add_scale(seen, 1 / federation.rounds, observed)

        def end(state: PyTree) -> Model:
            variables, _, (seen, scatters) = state
            spans = {
                name: federated_server.span(each, pool[0], homes) for name, each in scatters.items()
            }
            return {"variables": variables, "server": seen | spans}

        return Loop(
            federation.rounds,
            begin,
            lambda state, first, last: jax.lax.fori_loop(first, last, run_round, state),
            end,
            Epochs(1, len(data.member_rows), self.recipe.batch_size, lambda state: state[0]),
        )

    def models_at_once(self) -> int:
        return self.federation.clients

    def memory_settings(self) -> tuple[str, ...]:
        return ("the number of clients",)

    def passes(self) -> float:
        # The server compares each of the pool's records with every client's update.
        watching = (self.federation.clients + 6) * 2 / 3
        return self.federation.rounds * (self.recipe.passes() + watching)


class Federated(Method):
    """Trains from θ₀ by federated averaging, and lets the server attack as well."""

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        federation = base_model.settings_of(arm, Federation)
        self._check(arm, base_model, federation)
        recipe = base_model.with_own_pace(arm, base_model.plain(arm).replace(epochs=_LOCAL_EPOCHS))
        needs = {"initial": base_model.initial}
        count = None
        if federation.coordinates == "chosen":
            needs["ranking"] = base_model.scores(arm.score.name, arm)
            count = base_model.count(arm.rewind.rate, needs["ranking"])
        model = Stage("defended", Federate(recipe, federation, count), needs)
        signals = querying(model, federated_server.ReadServer())
        watching = Observer(federated_server.SERVER, signals, federated_server.ATTACKS)
        return Arm(arm, base_model, model, federation.guarantee(), observers=(watching,))

    def _check(self, arm: ArmSettings, base_model: BaseModel, federation: Federation) -> None:
        people = base_model.workload.data.people
        most = base_model.counts.members // SHARDS if people is None else len(people) // 2
        if federation.clients > most:
            raise UsageError(
                f"In arm {arm.name}, {federation.clients:,} clients would leave some with nothing "
                f"to train on. Set clients to at most {most:,}, or add records."
            )
        if federation.noise and "batch_stats" in base_model.architecture.shapes:
            raise UsageError(
                f"In arm {arm.name}, the clients would send BatchNorm's statistics without noise. "
                "Use GroupNorm (model.norm='group') or LayerNorm."
            )
