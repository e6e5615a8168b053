"""Opens the workdirs of earlier releases."""

import dataclasses
import json

from ml_collections import ConfigDict

from entangle.attacks import suite
from entangle.engine.stages import Stage
from entangle.messages import note, warning
from entangle.results import Results
from entangle.store.blocks import Store
from entangle.types import Json

#: Before warnings had codes, each kind always held one of these phrases.
_CODES = {
    "Membership looks inverted": "inverted_membership",
    "the two were not swapped": "swapped_sides",
    "The members differ from the non-members": "unlike_sides",
    "do not seem to be the labels' classes": "mismatched_columns",
    "only a part of a person's records": "people_on_both_sides",
    "too few records of rare classes": "rare_classes",
    "The label looks like a quantity": "label_looks_like_quantity",
    "looks like a repeated id": "repeated_id",
    "learned nothing that this audit can detect": "not_shown_to_learn",
}


def with_notices(results: Results) -> Results:
    """Gives codes to the notes and warnings of results that were stored without any."""
    data = results.data
    if data.notices:
        return results
    notices = [note("stored", text) for text in data.notes if text not in data.warnings]
    for text in data.warnings:
        code = next((code for phrase, code in _CODES.items() if phrase in text), "stored")
        notices.append(warning(code, text))
    return dataclasses.replace(results, data=dataclasses.replace(data, notices=notices))


def was_public(resolved: Json) -> bool:
    """Whether a stored search took the reference set as public, as version 0.1.0 did unasked."""
    frontier = resolved.get("frontier", {})
    return frontier.get("public_reference", True) and frontier.get("budget") is not None


def with_its_reading(resolved: Json) -> Json:
    """Keeps how tables were read before `data.infer_types`, and texts before `data.verbatim`."""
    data = {"infer_types": False} | resolved.get("data", {})
    if "verbatim" in data:
        return resolved | {"data": data}
    # That way has 64 tokens by default, and a length that is set is refused for other data.
    length = None if data.get("length") == 64 else data.get("length")
    return resolved | {"data": data | {"verbatim": False, "length": length}}


def with_its_defenses(resolved: Json) -> Json:
    """Keeps the forms that RelaxLoss and HAMP had before they followed their authors' code."""
    if "kl_direction" in resolved.get("score", {}):  # This field came with that change.
        return resolved
    finetune = dict(resolved.get("finetune", {}))
    named = json.dumps([resolved.get(section) for section in ("arms", "finetune", "rewind")])
    for defense, field, value in ("relaxloss", "form", "constant"), ("hamp", "reduction", "sum"):
        if f'"{defense}"' in named:
            finetune[field] = finetune.get(field) or value
    return resolved | {"finetune": finetune}


def with_its_own_attacks(config: ConfigDict, results: Results) -> ConfigDict | None:
    """Limits the attacks of a study of texts that was stored without each token's numbers.

    Returns None for any other study.
    """
    ran = results.audit.attacks
    if {"wbc", "ez_mia"} & {*ran}:
        return None
    limited = ConfigDict(config.to_dict(), type_safe=False)
    own = [attack for attack in config.audit.attacks or () if not isinstance(attack, str)]
    limited.audit.attacks = (*(name for name in ran if name in suite.ATTACKS), *own)
    return limited


def earlier_identity(store: Store, initial: Stage, identity: Json) -> Json | None:
    """Returns a module's identity by its forward pass alone, if the store vouches for that."""
    earlier = dict(identity)
    gradient = earlier.pop("gradient", None)
    if not gradient:
        return None
    stage = dataclasses.replace(initial, context={**(initial.context or {}), "model": earlier})
    return earlier if store.adopt(stage, earlier["fingerprint"], gradient) else None


def explained(change: str, versions: dict[str, str]) -> str:
    """Adds the likely cause to the message that a study's data or code seems to have changed."""
    if versions.get("entangle") != "0.1.0":
        return change
    return (
        "This study is from an earlier Entangle. Today's pools rare categories, and corrects "
        "DP-SGD's noise and unit. A study that either affects must train anew, so run it again. "
        f"If that is not the cause: {change}"
    )
