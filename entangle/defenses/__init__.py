"""Ways to train that leak less. Each is a small value that the one training engine runs."""

from entangle.defenses.base import Defense
from entangle.defenses.objectives import CCL, RelaxLoss

DEFENSES: dict[str, type[Defense]] = {"none": Defense, "ccl": CCL, "relaxloss": RelaxLoss}
