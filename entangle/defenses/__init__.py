"""Ways to train that leak less. Each is a small value that the one training engine runs."""

from entangle.defenses.base import Defense
from entangle.defenses.distillation import CrossFit, ReferenceDistillation
from entangle.defenses.dpsgd import DPSGD
from entangle.defenses.hamp import HAMP
from entangle.defenses.objectives import CCL, RelaxLoss
from entangle.defenses.past import PAST

DEFENSES: dict[str, type[Defense]] = {
    "none": Defense,
    "ccl": CCL,
    "relaxloss": RelaxLoss,
    "hamp": HAMP,
    "dpsgd": DPSGD,
    "past": PAST,
    "crossfit": CrossFit,
    "distill": ReferenceDistillation,
}
