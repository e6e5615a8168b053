"""Ways to train that are meant to leak less. Each is a small value that one training loop runs."""

from entangle.defenses.base import Defense
from entangle.defenses.distillation import (
    CrossFit,
    EnsembleToReference,
    EnsembleToSynthetic,
    ReferenceDistillation,
)
from entangle.defenses.dpsgd import DPSGD
from entangle.defenses.objectives import CCL, HAMP, PAST, Goldfish, NegGrad, RelaxLoss
from entangle.defenses.sinks import LogitSink, MemSinks, TiedDropout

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
    "neggrad": NegGrad,
}
