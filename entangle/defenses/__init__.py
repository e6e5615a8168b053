"""Ways to train that are meant to leak less. Each is a small value that one training loop runs."""

from entangle.defenses.base import Defense
from entangle.defenses.ccl import CCL
from entangle.defenses.crossfit import CrossFit
from entangle.defenses.distillation import ReferenceDistillation
from entangle.defenses.dpsgd import DPSGD
from entangle.defenses.ensemble import EnsembleToReference, EnsembleToSynthetic
from entangle.defenses.goldfish import Goldfish
from entangle.defenses.hamp import HAMP
from entangle.defenses.logit_sink import LogitSink
from entangle.defenses.past import PAST
from entangle.defenses.relaxloss import RelaxLoss
from entangle.defenses.tied_dropout import MemSinks, TiedDropout

#: The names by which a config or a flag can choose ours. A defense needs no entry here to be used.
DEFENSES: dict[str, type[Defense]] = {
    "none": Defense,
    "ccl": CCL,
    "relaxloss": RelaxLoss,
    "hamp": HAMP,
    "dpsgd": DPSGD,
    "past": PAST,
    "crossfit": CrossFit,
    "distill": ReferenceDistillation,
    "goldfish": Goldfish,
    "ensemble": EnsembleToReference,
    "synthetic": EnsembleToSynthetic,
    "logit_sink": LogitSink,
    "tied_dropout": TiedDropout,
    "memsinks": MemSinks,
}
