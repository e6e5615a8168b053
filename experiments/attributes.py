"""Checks attribute inference: its false alarms, and its figures beside ART's.

    python experiments/attributes.py [RUNS]
    pip install adversarial-robustness-toolbox && python experiments/attributes.py art

Each run draws 300 people with 2 records each. Their sensitive value goes with a feature and with
the label, so that it can be partly imputed. No model leaks it, and so the advantage's interval
should hold 0.
"""

import sys

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

import entangle
from entangle.attacks.design import Membership, OneTarget, membership_of
from entangle.audit import attributes
from entangle.audit.leakage import Auditor
from entangle.audit.splits import in_pairs
from entangle.data import arrays
from entangle.results import RECORDS
from entangle.stats.intervals import Interval

PEOPLE = np.arange(600) // 2


def draw(rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """Returns inputs whose first column is sensitive, and labels."""
    value = rng.randint(2, size=PEOPLE.max() + 1)[PEOPLE]
    others = rng.randn(len(PEOPLE), 3) + np.outer(value, [1, 0, 0])
    labels = value + others[:, 1] + rng.randn(len(PEOPLE)) > 0.5
    return np.c_[value, others], labels.astype(int)


def advantage(seed: int, design: Membership, reads_column: bool) -> Interval:
    """A forest that reads the column trains on other people, and one that does not, on members."""
    rng = np.random.RandomState(seed)
    inputs, labels = draw(rng)
    used = slice(None) if reads_column else slice(1, None)
    signals = []
    for is_member in design.is_member:
        own = draw(rng) if reads_column else (inputs[is_member], labels[is_member])
        forest = RandomForestClassifier(10, random_state=seed).fit(own[0][:, used], own[1])
        varied = (np.c_[np.full(len(inputs), value), inputs[:, 1:]] for value in range(2))
        logits = [np.log(forest.predict_proba(each[:, used]) + 0.01) for each in varied]
        signals.append(entangle.attacks.signal(logits, labels).T)
    dataset = arrays.with_sensitive(arrays.from_arrays(inputs, labels, PEOPLE), [0])
    [column] = attributes.sensitive_columns(dataset)
    auditor = Auditor(design, {RECORDS: np.ones(len(PEOPLE), bool)}, seed, 500)
    figures = attributes.infer(auditor, attributes.Answers(column, np.array(signals)))
    return figures["advantage"].interval()


def false_alarms(runs: int) -> None:
    """Prints how often the interval holds 0, in a study and for one model."""
    pairs = in_pairs(0, np.arange(4), len(PEOPLE), people=PEOPLE)
    designs = {
        "a study of 4 models": membership_of(pairs, None, PEOPLE),
        "one model": OneTarget((PEOPLE < 240)[None], None, PEOPLE),
    }
    for name, design in designs.items():
        for reads_column, why in enumerate(["never reads the column", "trained on other people"]):
            found = [advantage(seed, design, bool(reads_column)) for seed in range(runs)]
            covered = sum(each.low <= 0 <= each.high for each in found)
            alarms = sum(each.low > 0 for each in found)
            mean = 100 * np.mean([each.value for each in found])
            print(f"{name}, {why}, in {runs} runs:")
            print(f"  holds 0 in {covered}, is above in {alarms}, and has the mean {mean:+.1f}")


def beside_art() -> None:
    """Attacks a fully grown tree, whose first column is a coin flip that half shows in another."""
    from art.attacks.inference import attribute_inference as peers
    from art.estimators.classification.scikitlearn import ScikitlearnDecisionTreeClassifier

    rng = np.random.RandomState(0)
    coins = rng.randint(2, size=8000).astype(float)
    labels = rng.randint(6, size=8000)
    sides = {"members": slice(4000), "non_members": slice(4000, None)}
    config = entangle.default_config()
    config.audit.update(sensitive=(0,), attacks=("loss",))
    for shows in (0, 1):
        inputs = np.c_[coins, rng.randn(8000) + shows * coins, rng.randn(8000)]
        given = {side: (inputs[rows], labels[rows]) for side, rows in sides.items()}
        tree = DecisionTreeClassifier(max_features=1, random_state=0).fit(*given["members"])
        results = entangle.audit_model(tree, config, shadows=False, **given)
        ours = results["arms"]["model"]["attributes"]["0"]
        if shows:
            imputer = peers.AttributeInferenceBaselineTrueLabel("lr", attack_feature=0)
            imputer.fit(*given["members"])
            rest, own_labels = given["non_members"]
            guesses = {"imputation": imputer.infer(rest[:, 1:], own_labels, values=[0.0, 1.0])}
        else:
            attack = peers.AttributeInferenceWhiteBoxDecisionTree(
                ScikitlearnDecisionTreeClassifier(tree), attack_feature=0
            )
            guesses = {
                side: attack.infer(rest[:, 1:], own, values=[0.0, 1.0], priors=[0.5, 0.5])
                for side, (rest, own) in given.items()
            }
        for figure, guessed in guesses.items():
            true = coins[sides.get(figure, sides["non_members"])]
            theirs = np.mean([np.mean(guessed.ravel()[true == v] == v) for v in (0, 1)])
            value, low, high = (100 * end for end in ours[figure].values())
            print(f"{figure}: ours {value:.1f} [{low:.1f}, {high:.1f}], ART {100 * theirs:.1f}")


if __name__ == "__main__":
    if sys.argv[1:] == ["art"]:
        beside_art()
    else:
        false_alarms(int(sys.argv[1]) if sys.argv[1:] else 200)
