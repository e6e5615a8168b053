"""A linear model from scikit-learn and boosting from LightGBM, as the weights of our own modules.

Each tunes itself by cross-validation on its members, and is calibrated on the same folds.
"""

import math
from typing import Annotated, NamedTuple, cast

import jax
import numpy as np
from flax import linen as nn
from flax import struct

from entangle.components import COUNT, FLAG, POSITIVE, Component, Rule, Trait, one_of
from entangle.engine.stages import Data, EagerProcedure, Model
from entangle.learners import calibration, gradients
from entangle.models.boosted_trees import BoostedTrees, variables_of
from entangle.models.classifiers import MLP, SquashedMLP
from entangle.models.network import Network, flattened
from entangle.types import Array, Json, Variables

FOLDS = 5
DEPTH = Rule(int, "a whole number from 1 to 8", lambda n: 1 <= n <= 8)
#: No further fold is used once so many records have been held out.
_ENOUGH_HELD_OUT = 4000
#: The penalties that a linear model tries, against the mean loss, until one is clearly worse. Those
#: of L1 are shares of the least that leaves no input, so that even the first keeps some.
_L2_FACTORS = 10 ** np.arange(0, -5.1, -0.5)
_L1_SHARES = 0.6 / 2.5 ** np.arange(7)
_CLEARLY_WORSE = 0.002
#: Boosting stops once so many rounds have brought no gain on the folds.
_PATIENCE = 30
#: The leaves' L2 penalty, in the unit of the summed second derivatives.
_LEAF_PENALTY = 5.0
#: A threshold would otherwise be halfway between two people's own values. It lies on a fixed grid,
#: with so many steps to a standard deviation near the mean, and wider ones further out.
_GRID = 64


class Problem(NamedTuple):
    """One model's members.

    Attributes:
        outputs: The number of classes, or 1 for a regression.
        folds: The rows to fit on and the rows to test on, of each fold.
    """

    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    outputs: int
    folds: list[tuple[np.ndarray, np.ndarray]]
    seed: int

    @property
    def held_out(self) -> np.ndarray:
        """The rows that the folds test on, in order."""
        return np.concatenate([tested for _, tested in self.folds])

    def calibration(self, unseen: np.ndarray) -> calibration.Calibration:
        """Fits one to the outputs that the folds' models gave on `held_out`."""
        # Any rows beyond those get no weight, so that all models share one compiled program.
        outputs = np.zeros((len(self.targets), self.outputs), np.float32)
        weights = np.zeros_like(self.weights)
        outputs[self.held_out] = unseen
        weights[self.held_out] = self.weights[self.held_out]
        return calibration.fit(jax.random.key(0), outputs, self.targets, weights)


class Learner(Component):
    """The settings of a library's model."""

    requires = (Trait.ONE_TARGET, Trait.REAL_INPUTS)

    def module(self, outputs: int) -> nn.Module:
        """Returns the module that it gives the weights of."""
        raise NotImplementedError

    def fit(self, problem: Problem, module: nn.Module) -> Variables:
        """Returns the calibrated model."""
        raise NotImplementedError


class Linear(Learner):
    """Logistic regression, or for a quantity, least squares.

    Attributes:
        penalty: `"l2"`, or `"l1"`, which uses few inputs and so leaks less.
        strength: The penalty's factor, as a multiple of the one that predicts best.
        squash: Whether long tails are drawn in first, as suits counts and amounts.
    """

    penalty: Annotated[str, one_of("l2", "l1")] = "l2"
    strength: Annotated[float, POSITIVE] = 1.0
    squash: Annotated[bool, FLAG] = False

    def module(self, outputs: int) -> nn.Module:
        return (SquashedMLP if self.squash else MLP)(outputs, ())

    def fit(self, problem: Problem, module: nn.Module) -> Variables:
        if self.squash:
            problem = problem._replace(inputs=np.asarray(SquashedMLP.squashed(problem.inputs)))
        factors = _L2_FACTORS if self.penalty == "l2" else _L1_SHARES * _steepest(problem)
        losses: list[float] = []
        for factor in factors:
            losses.append(_loss(problem, self._on_folds(problem, factor)))
            if losses[-1] > (1 + _CLEARLY_WORSE) * min(losses):
                break
        factor = min(self.strength * factors[np.argmin(losses)], factors[0])
        fitted = problem.calibration(self._on_folds(problem, factor))
        everyone = np.arange(len(problem.targets))
        kernel, bias = fitted.applied(*self._weights(problem, everyone, factor))
        return {"params": {"Dense_0": {"kernel": kernel, "bias": bias}}}

    def _on_folds(self, problem: Problem, factor: float) -> np.ndarray:
        outputs = []
        for fitted_on, tested in problem.folds:
            kernel, bias = self._weights(problem, fitted_on, factor)
            outputs.append(problem.inputs[tested] @ kernel + bias)
        return np.concatenate(outputs)

    def _weights(
        self, problem: Problem, rows: np.ndarray, factor: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the kernel and the bias for some rows, whose mean loss has that penalty."""
        from sklearn import linear_model  # Slow to import.

        inputs = problem.inputs[rows].astype(float)
        targets = problem.targets[rows]
        # Dividing the loss serves as the penalty, whose name differs between releases.
        weights = problem.weights[rows] / (factor * len(rows))
        if problem.outputs == 1:
            model = linear_model.Ridge()
            if self.penalty == "l1":
                model = linear_model.Lasso(1 / weights.sum())
        else:
            model = linear_model.LogisticRegression(max_iter=1000)
            if self.penalty == "l1":
                model.set_params(l1_ratio=1, solver="saga", tol=1e-2, random_state=problem.seed)
            # A tenth of an average record for each class gives an absent one its output too.
            inputs = np.vstack([inputs, np.tile(inputs.mean(0), (problem.outputs, 1))])
            targets = np.append(targets, np.arange(problem.outputs))
            weights = np.append(weights, np.full(problem.outputs, weights.mean() / 10))
        model.fit(inputs, targets, weights)
        both = np.column_stack([np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)])
        both = _as_outputs(both.T, problem.outputs).astype(np.float32)
        return both[:-1], both[-1]


class Boosting(Learner):
    """Gradient boosting.

    Attributes:
        max_depth: The most forks on a tree's way to a leaf.
        min_leaf: The fewest rows in a leaf.
        bins: Into how many ranges at most a column's values are cut. A fork lies between two.
        strength: It takes the number of rounds that predicts best, divided by this.
        shrinkage: The factor on each round's step.
        rounds: The most rounds.
    """

    max_depth: Annotated[int, DEPTH] = 3
    min_leaf: Annotated[int, COUNT] = 20
    bins: Annotated[int, Rule(int, "a whole number from 3 to 255", lambda n: 3 <= n <= 255)] = 255
    strength: Annotated[float, Rule(float, "1 or more", lambda x: 1 <= x < math.inf)] = 1.0
    shrinkage: Annotated[float, POSITIVE] = 0.1
    rounds: Annotated[int, COUNT] = 400

    def module(self, outputs: int) -> nn.Module:
        return BoostedTrees(outputs, self.rounds, self.max_depth)

    def fit(self, problem: Problem, module: nn.Module) -> Variables:
        import lightgbm  # Slow to import.

        module = cast(BoostedTrees, module)
        parameters = self._parameters(problem, module.shape[1])
        steps = on_grid(problem.inputs)
        table = lightgbm.Dataset(steps, problem.targets, weight=problem.weights, params=parameters)
        stopping = lightgbm.early_stopping(_PATIENCE, verbose=False)
        on_folds = lightgbm.cv(
            parameters,
            table,
            module.rounds,
            problem.folds,
            callbacks=[stopping],
            return_cvbooster=True,
        )["cvbooster"]
        on_folds = cast(lightgbm.CVBooster, on_folds)
        rounds = math.ceil(on_folds.best_iteration / self.strength)
        margins = [
            booster.predict(steps[tested], num_iteration=rounds, raw_score=True, num_threads=1)
            for booster, (_, tested) in zip(on_folds.boosters, problem.folds, strict=True)
        ]
        unseen = np.concatenate(margins).reshape(-1, module.shape[1])
        fitted = problem.calibration(_as_outputs(unseen, problem.outputs))
        dumped = lightgbm.train(parameters, table, rounds).dump_model()
        features, thresholds, leaves = _complete(dumped, module)
        return variables_of(features, thresholds, *fitted.applied(leaves, 0.0))

    def _parameters(self, problem: Problem, trees_in_a_round: int) -> Json:
        return {
            "objective": {1: "regression", 2: "binary"}.get(problem.outputs, "multiclass"),
            "num_class": trees_in_a_round,
            "max_depth": self.max_depth,
            "num_leaves": 2**self.max_depth,
            "min_data_in_leaf": self.min_leaf,
            "max_bin": self.bins,
            "learning_rate": self.shrinkage,
            "lambda_l2": _LEAF_PENALTY,
            "use_missing": False,
            "seed": problem.seed,
            "deterministic": True,
            "force_row_wise": True,
            "num_threads": 1,
            "verbosity": -1,
        }


class FitLearner(EagerProcedure):
    """Fits a `Learner` on the members."""

    learner: Learner
    class_weights: tuple[float, ...] | None = struct.field(pytree_node=False, default=None)

    def __call__(self, key: Array, network: Network, data: Data, initial: Model) -> Model:
        module = cast(MLP | BoostedTrees, network.module)
        inputs, targets = data.members
        seed = int(jax.random.bits(key)) >> 1
        weights = np.asarray(gradients.weights(data, self.class_weights, by_person=False))
        dealt = folds(seed, targets, np.asarray(gradients.persons(data)))
        problem = Problem(flattened(inputs), targets, weights, module.classes, dealt, seed)
        return {"variables": jax.device_get(self.learner.fit(problem, module))}

    def passes(self) -> float:
        return 10.0


def folds(
    seed: int, targets: np.ndarray, persons: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Deals whole people into folds, in the order of their mean target, so that those are alike."""
    sizes = np.bincount(persons)
    coins = np.random.RandomState(seed).rand(len(sizes))
    order = np.lexsort([coins, np.bincount(persons, targets) / sizes])
    fold = (np.argsort(order) % FOLDS)[persons]
    needed = min(-(-FOLDS * _ENOUGH_HELD_OUT // len(targets)), FOLDS, len(sizes))
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(needed)]


def on_grid(inputs: np.ndarray) -> np.ndarray:
    """Returns the nearest step of the grid to each input."""
    return np.rint(np.arcsinh(inputs) * _GRID)


def _as_outputs(margins: np.ndarray, outputs: int) -> np.ndarray:
    return np.hstack([np.zeros_like(margins), margins]) if outputs == 2 else margins


def _steepest(problem: Problem) -> float:
    """The largest derivative of the mean loss by a weight, where the model is a constant."""
    targets = problem.targets[:, None]
    if problem.outputs > 1:
        targets = targets == np.arange(problem.outputs)
    errors = targets - np.average(targets, 0, problem.weights)
    slopes = problem.inputs.T @ (problem.weights[:, None] * errors) / len(errors)
    return max(float(abs(slopes).max()), 1e-6)


def _loss(problem: Problem, unseen: np.ndarray) -> float:
    targets = problem.targets[problem.held_out]
    if problem.outputs == 1:
        losses = (unseen[:, 0] - targets) ** 2
    else:
        losses = np.logaddexp.reduce(unseen, 1) - unseen[np.arange(len(targets)), targets]
    return float(np.average(losses, weights=problem.weights[problem.held_out]))


def _complete(dumped: Json, module: BoostedTrees) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns LightGBM's trees as complete ones: their features, thresholds and leaves."""
    leaves = np.zeros((*module.shape, 2**module.depth), np.float32)
    features = np.zeros((*module.shape, 2**module.depth - 1), np.int32)
    thresholds = np.zeros(features.shape, np.float32)

    def fill(tree: tuple[int, int], node: Json, level: int, place: int) -> None:
        if "leaf_value" in node:  # Either side of the forks below it then gives the same.
            span = 2 ** (module.depth - level)
            leaves[*tree, place * span : (place + 1) * span] = node["leaf_value"]
            return
        fork = *tree, 2**level - 1 + place
        features[fork] = node["split_feature"]
        thresholds[fork] = np.sinh((np.floor(node["threshold"]) + 0.5) / _GRID)
        fill(tree, node["left_child"], level + 1, 2 * place)
        fill(tree, node["right_child"], level + 1, 2 * place + 1)

    for index, tree in enumerate(dumped["tree_info"]):
        fill(divmod(index, module.shape[1]), tree["tree_structure"], 0, 0)
    return features, thresholds, leaves
