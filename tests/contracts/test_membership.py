"""What every `Membership` must do."""

import numpy as np
import pytest

from entangle.attacks import suite
from entangle.attacks.design import Membership, Moments, OneTarget, membership_of, sides_of
from entangle.attacks.signals import Signals
from entangle.audit.splits import in_pairs
from entangle.metrics import auc

rng = np.random.RandomState(0)
DESIGNS = {
    "pairs": membership_of(in_pairs(0, np.arange(8), 600)),
    "coin flips": membership_of(rng.rand(12, 600) < 0.5),
    "half for each record": membership_of(rng.rand(8, 600).argsort(0) < 4),
    "one target": OneTarget(np.vstack([rng.rand(600) < 0.5, in_pairs(0, np.arange(8), 600)])),
}
every_design = pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)


def test_every_implementation_is_covered():
    assert {type(design) for design in DESIGNS.values()} == set(Membership.__subclasses__())


@every_design
def test_each_target_has_shadows_that_are_neither_it_nor_its_complement(design):
    assert sorted(np.concatenate(design.groups)) == design.targets.tolist()
    for group in design.groups:
        shadows = design.shadows(group)
        agreement = (design.is_member[shadows] == design.is_member[group[0]]).mean(1)
        assert len(shadows) == len(design.is_member) - len(group)
        assert ((agreement > 0.3) & (agreement < 0.7)).all()


@every_design
def test_moments_are_those_of_each_groups_own_shadows(design):
    values = np.random.RandomState(1).randn(*design.is_member.shape, 1)
    for group, found in design.moments(values):
        shadows = design.shadows(group)
        expected = Moments.of(values[shadows], sides_of(design.is_member[shadows]))
        np.testing.assert_allclose(found.mean, expected.mean, atol=1e-12)


@every_design
def test_a_resample_keeps_partners_together_and_the_sizes_as_they_are(design):
    drawn = design.resamples(0, 50, 20)
    assert set(drawn.records.sum(1)) == {50}
    assert set(drawn.models.sum(1)) == {len(design.targets)}
    assert all(
        (drawn.models[:, group] == drawn.models[:, group[:1]]).all() for group in design.groups
    )


@every_design
def test_a_part_of_it_is_a_membership_too(design):
    part = design.among(np.arange(4), np.arange(100))
    assert (part.is_member == design.is_member[:4, :100]).all()
    assert part.paired == design.paired
    assert len(part.targets) == 4


@every_design
def test_an_attack_learns_nothing_from_counting_a_records_shadows(design):
    def count(given):
        return -given.is_in.sum(0)

    signals = Signals(np.zeros((*design.is_member.shape, 1)), np.zeros(600, int))
    scores = suite.run("count", signals, design, suite.named([count])["count"])
    assert auc(scores, design.is_member[design.targets]) == pytest.approx(0.5, abs=0.02)
