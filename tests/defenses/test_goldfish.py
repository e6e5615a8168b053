import numpy as np
import pytest

from entangle.defenses.objectives import Goldfish

TOKENS = np.random.RandomState(0).randint(0, 50_000, (200, 60), np.int32)


@pytest.mark.parametrize("one_in", [2, 3, 4])
@pytest.mark.parametrize("tokens", [TOKENS, TOKENS % 10, TOKENS * 4], ids=["any", "few", "even"])
def test_one_token_in_so_many_leaves_the_loss_and_the_inputs_stay(tokens, one_in):
    inputs, targets = Goldfish(drop_one_in=one_in).training_set((tokens, TOKENS), None, None)
    assert inputs is tokens
    assert np.all((targets == TOKENS) | (targets == -1))
    assert np.mean(targets == -1) == pytest.approx(1 / one_in, abs=0.02)


def test_exactly_the_13_tokens_before_decide_wherever_they_stand():
    dropped = np.array(Goldfish().dropped(TOKENS))
    assert (Goldfish().dropped(TOKENS[:, 7:])[:, 12:] == dropped[:, 19:]).all()
    changed = TOKENS + (np.arange(60) == 20)
    differs = (Goldfish().dropped(changed) != dropped).any(0)
    assert np.flatnonzero(differs).tolist() == list(range(20, 33))
