"""Trains the model to ship by the recipe that a study audited, and audits that model too."""

import dataclasses
import numbers
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from entangle import files
from entangle.errors import UsageError
from entangle.measure import assessment, one_model
from entangle.measure.evidence import OUTSIDE_ARM, OUTSIDE_ARMS
from entangle.measure.findings import measure
from entangle.messages import Notice
from entangle.plan import loading
from entangle.plan.arm import Arm
from entangle.plan.estimators import FitEstimator
from entangle.progress import say
from entangle.release import disclosure, serving, training
from entangle.release.records import Roles, ShippingRows, by_coin
from entangle.report import cautions, terminal
from entangle.results import Figures, OneModel, Shipped, ShippedModel, as_json
from entangle.settings.config import KEPT_ARMS, Settings
from entangle.store import buckets, erasures, ownership, workdir
from entangle.study import publishing
from entangle.study.finished import FinishedStudy
from entangle.study.shadows import Reading
from entangle.tasks import Task
from entangle.types import Json, PyTree

#: The version of `ship.json` and of the folder that it is in.
FORMAT = 2
FILE = "ship.json"
DEFAULT_HELD_OUT = 0.2


class Shipment(NamedTuple):
    """A model that was shipped.

    Attributes:
        summary: The whole of it, of which a model with an ε publishes only a part.
        model: What its study's results say of it.
        estimator: The fitted one, if the arm is an outside estimator.
    """

    folder: Path
    summary: Shipped
    model: ShippedModel
    arm: Arm
    estimator: object = None


class _OwnAudit(NamedTuple):
    """What an audit of the shipped model found, or among the cautions, why there was none."""

    cautions: list[str]
    figures: Figures | None = None
    description: OneModel | None = None
    attacks: Sequence[str] = ()
    blindness: Sequence[str] = ()


def ship(study: FinishedStudy, output: Path, held_out: float = DEFAULT_HELD_OUT) -> Shipment:
    """Writes the folder, whole or not at all."""
    if not (isinstance(held_out, numbers.Real) and 0 <= float(held_out) < 1):
        raise UsageError(f"Cannot hold out {held_out!r} of the pool. Give a share below 1, or 0.")
    published = training.for_publishing(study.plan.settings, study.data, study.task, study.arm)
    task = published.task
    rows = _draw_rows(study, task, held_out, privately=bool(published.noisy))
    roles = rows.roles(task)
    arm = study.arm_for(task, roles.data, published.counts(roles))
    with training.new_folder(output) as draft:
        say(loading.describe(task, study.plan.source))
        reading = study.reading_of(task)
        fitting = arm.model.procedure
        estimator = None
        if isinstance(fitting, FitEstimator):
            estimator = fitting.fit_one(rows.members)
            serving.write(draft, task, arm, None)
            model = fitting.read_one(estimator, roles.members.examples[1], reading.readings.data)
        else:
            model = training.train(arm, draft).one(arm.model)
        audit = _audit(study, arm, roles, reading, model)
        doubts = assessment.shipping_notices(study.run.results, arm.settings.name, audit.figures)
        summary = _summary(study, arm, roles, held_out, audit, doubts)
        if published.noisy:  # No seed gives these rows again.
            summary = dataclasses.replace(summary, held_out_rows=roles.held_out)
        content = training.seal(draft, FILE, summary, task)
        (draft / "README.txt").write_text(f"{_readme(summary, content)}\n", "utf-8")
        # An estimator's folder has no weights, and so can be the same for other data.
        name = serving.name_of(draft) if arm.has_weights else summary.fingerprint
        if published.noisy:  # Its folder lacks the figures, so they are kept first.
            where = _keep_in_workdir(study.home, name, output, summary)
            say(f"The ε does not cover the model's exact sizes and figures, so they are in {where}")
    described = ShippedModel(
        name=name,
        arm=summary.arm,
        fingerprint=summary.fingerprint,
        held_out=held_out,
        figures=audit.figures,
        attacks=list(audit.attacks),
        audit=audit.description,
        doubts=[*(notice.code for notice in doubts), *audit.blindness],
    )
    return Shipment(output.resolve(), summary, described, arm, estimator)


def ship_and_record(study: FinishedStudy, output: Path, held_out: float) -> Shipment:
    """Ships a model, and records that in the workdir unless nothing can be written there now."""
    shipment = ship(study, output, held_out)
    if erasures.since(study.home, shipment.summary.fingerprint):
        raise UsageError(
            f"People were erased from {study.home} meanwhile, and the model in {output} trained on "
            "them. Delete it, and ship again."
        )
    try:
        with workdir.claim(study.home):
            record(study, shipment)
    except (UsageError, PermissionError) as error:
        say(f"The model is shipped, but its study's summary does not show it. {error}")
    return shipment


def record(study: FinishedStudy, shipment: Shipment) -> None:
    """Puts a model into its study's results and summary. The workdir must be claimed."""
    _keep_in_workdir(study.home, shipment.model.name, shipment.folder, shipment.summary)
    erased = sum(receipt.people or receipt.rows for receipt in erasures.receipts(study.home))
    for folder in dict.fromkeys([study.run.folder, study.home]):
        # An arm that was one point of a config's sweep has a shorter name in a study by itself.
        later = erasures.since(study.home, workdir.read(folder).results.data.fingerprint)
        arm = later[0].arm if later else shipment.model.arm
        publishing.add_shipped(folder, dataclasses.replace(shipment.model, arm=arm, erased=erased))


def rows_of(summary: Json, task: Task) -> ShippingRows:
    """Finds again which of its study's records a shipped model trained on, from its summary."""
    count = len(task.dataset.labels)
    if "held_out_rows" in summary:
        return ShippingRows.all_but(np.isin(np.arange(count), summary["held_out_rows"]))
    settings = Settings(workdir.as_config(summary["config"]))
    splits = loading.split(settings, task)
    has_reference = bool(summary["records"]["reference"])
    return ShippingRows.of(settings.seed, count, splits, summary["held_out"], has_reference)


def _draw_rows(study: FinishedStudy, task: Task, share: float, *, privately: bool) -> ShippingRows:
    count = len(task.dataset.labels)
    if privately:
        return ShippingRows.all_but(by_coin(count, task.dataset.people, share))
    needs_others = study.arm.trains_on_reference or "reference" in training.sets_scored(study.arm)
    return ShippingRows.of(study.plan.settings.seed, count, study.plan.splits, share, needs_others)


def _audit(
    study: FinishedStudy, arm: Arm, roles: Roles, reading: Reading, model: PyTree
) -> _OwnAudit:
    """`model` is what the arm's last stage gives."""
    untested = "This model was not itself tested."
    if study.lack_of_shadows:
        return _OwnAudit([f"{untested} {study.lack_of_shadows}"])
    if not roles.held_out:
        return _OwnAudit([f"{untested} That takes records that are held out, by --held_out."])
    task = arm.base_model.task
    splits = study.plan.splits
    rows = np.flatnonzero(~splits.is_canary)
    records = study.pool_records(task, ~np.isin(splits.pool, roles.held_out), rows)
    shortage = records.shortage()
    if shortage:
        return _OwnAudit([f"{untested} {shortage} Raise --held_out."])
    say("Auditing it, with the study's models as shadows.")
    responses, shadows = study.shadows.beside(model, rows, reading=reading)
    of_weights = {}
    if arm.has_weights:
        of_weights = one_model.read_weights(
            arm.model.workload, None, model["variables"], records.examples, shadows
        )
    described = OUTSIDE_ARMS[OUTSIDE_ARM]
    target = one_model.Target(described, responses, of_weights, shadows, shadows.attributes)
    options = one_model.Options.of(study.plan.settings)
    findings = measure(
        one_model.evidence_of(
            task, records, {OUTSIDE_ARM: target}, options, source=study.plan.source
        )
    )
    result = findings.results.arms[OUTSIDE_ARM]
    doubts = [notice.text for notice in training.doubts_in(findings)]
    judged = assessment.assess(findings.results)
    return _OwnAudit(
        [*doubts, cautions.not_tested(judged)],
        Figures.of(roles.members.size, result),
        findings.results.audit.one_model,
        findings.results.attacks_on([OUTSIDE_ARM]),
        [reason.value for reason in judged.blindness],
    )


def _summary(
    study: FinishedStudy,
    arm: Arm,
    roles: Roles,
    held_out: float,
    audit: _OwnAudit,
    doubts: list[Notice],
) -> Shipped:
    audited_members = study.arm.base_model.counts.members
    return Shipped(
        format=FORMAT,
        arm=arm.settings.name,
        settings=arm.settings.used,
        privacy=training.stated_guarantee(arm),
        differences=list(_differences(study, arm)),
        cautions=[*(each.text for each in doubts), *training.cautions_about(arm), *audit.cautions],
        fingerprint=study.task.fingerprint,
        held_out=held_out,
        records={
            "train": roles.members.size,
            "reference": roles.reference.size,
            "test": roles.test.size,
        },
        audited=Figures.of(audited_members, study.result),
        measured=audit.figures,
        audit=audit.description,
        inputs_fingerprint=arm.base_model.task.fingerprint,
        config=_config(arm),
        versions=workdir.versions(),
    )


def _config(arm: Arm) -> Json:
    """The study's config, with this arm's one value in each field that had several."""
    config = arm.settings.shared.resolved()
    config.pop(KEPT_ARMS, None)
    return config


def _differences(study: FinishedStudy, arm: Arm) -> Iterator[str]:
    then = study.arm.base_model.counts
    now = arm.base_model.counts
    sizes = f"It trained on {now.members:,} records, and each audited model on {then.members:,}."
    if arm.recipe and now.members > then.members:
        sizes += " With as many epochs, it took more steps."
    yield sizes
    if now.known:
        yield f"Its recipe used {now.known:,} reference records, and theirs {then.known:,}."
    seeds = study.run.results.audit.seeds
    if seeds:
        yield (
            f"The study's figures are means over {len(seeds)} seeds. Its own test records and "
            f"shadows are those of seed {seeds[0]}."
        )
    canaries = study.run.results.data.canaries
    if canaries:
        yield f"The study made {canaries:,} records into canaries. It saw them unchanged."
    drawn = "Its initial weights and the randomness" if arm.recipe else "The randomness"
    yield f"{drawn} of its training came from a secret seed."
    stated = training.stated_guarantee(arm)
    audited = study.arm.guarantee
    if stated and audited:
        yield (
            f"Its ε is {stated.epsilon:.3g} with a noise of {stated.noise:.3g}, and theirs was "
            f"{audited.epsilon:.3g} with {audited.noise:.3g}. Its own also pays for noisy "
            "preprocessing, which can lose categories and detail that theirs had."
        )
    installed = workdir.versions()
    ran_with = study.run.provenance["versions"]
    changed = [name for name, version in ran_with.items() if installed.get(name) != version]
    if changed:
        yield f"The study ran with other versions of {', '.join(changed)}."


def _keep_in_workdir(folder: Path, name: str, output: Path, summary: Shipped) -> Path:
    """Returns the file, by the name that the user knows the workdir by."""
    path = folder / ownership.SHIPPED / f"{name}.json"
    folders = [
        *dict(disclosure.notes_in(path.parent)).get(path, {}).get("folders", ()),
        str(output.resolve()),
    ]
    content = as_json(summary) | {"folders": list(dict.fromkeys(folders))}
    files.write_texts({path: files.to_json(content)}, private=True)
    buckets.upload(path.parent)
    return Path(buckets.name_of(folder), ownership.SHIPPED, path.name)


def _readme(summary: Shipped, content: Json) -> str:
    """Puts what `ship.json` holds into words."""
    if summary.privacy:
        return terminal.private_shipment_text(content["arm"], content["cautions"])
    said = dataclasses.replace(summary, arm=content["arm"], cautions=content["cautions"])
    return terminal.shipment_text(said)
