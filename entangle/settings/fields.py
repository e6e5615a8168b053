"""Every config field, with its default, the values that it takes, and what it means."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from entangle.components import (
    AMOUNT,
    ANYTHING,
    COLUMN,
    COUNT,
    FLAG,
    FRACTION,
    NAMES,
    POSITIVE,
    SHARES,
    SIZE,
    TEXT,
    WHOLE,
    WIDTHS,
    Component,
    Rule,
    one_of,
    rule_of,
    setting_fields,
)
from entangle.defenses import DEFENSES
from entangle.masks import GRANULARITIES
from entangle.scorers import SCORES

T = TypeVar("T")


@dataclasses.dataclass
class Field(Generic[T]):
    """One config field.

    Attributes:
        default: None leaves the choice to whatever uses the field.
        meaning: Its entry in the reference.
        takes_code: Whether its value may be a user's function or object.
        path: Its name in a config, such as `train.epochs`.
    """

    default: T
    rule: Rule
    meaning: str
    takes_code: bool = False
    path: str = ""

    def __set_name__(self, section: type["Section"], name: str) -> None:
        self.path = f"{section.prefix}{name}"

    @overload
    def __get__(self, section: None, owner: type) -> Self: ...

    @overload
    def __get__(self, section: "Section", owner: type) -> T: ...

    def __get__(self, section: "Section | None", owner: type) -> "Self | T":
        return self if section is None else section.read(self.path)


class Section:
    """Some fields of a config. Reading one counts as using it, so none is silently ignored."""

    prefix: ClassVar[str] = ""

    def __init__(self, read: Callable[[str], Any]):
        self.read = read

    @classmethod
    def fields(cls) -> list[Field[Any]]:
        """Lists the section's fields."""
        return [field for field in vars(cls).values() if isinstance(field, Field)]


ATTACK_LIST = Rule(
    tuple,
    "a tuple of attacks, or of their names",
    lambda items: all(isinstance(item, str) or callable(item) for item in items),
)
_COLUMNS = Rule(tuple, "a tuple of columns", lambda items: all(map(COLUMN.accepts, items)))
_SIZE_OR_FILE = Rule(
    object,
    f"{SIZE.demand}, or the path of a file of ids as text",
    lambda x: isinstance(x, str) or (type(x) in (int, float) and SIZE.accepts(x)),
)
_MODEL_COUNT = Rule(
    int,
    "at most 10,000, and an even number of at least 4: models come in pairs, and with one pair, "
    "LiRA and RMIA have 0 shadow models where they need 2",
    lambda n: 4 <= n <= 10_000 and n % 2 == 0,
)


def _is_pattern(text: str) -> bool:
    try:
        return bool(re.compile(text))
    except re.error:
        return False


class DataFields(Section):
    prefix = "data."

    source = Field("digits", TEXT, "A built-in name, a path, or `tfds:NAME`.")
    label = Field[str | int]("", COLUMN, "A table's label column, by name or index.")
    id = Field[str | int]("", COLUMN, "The column that names the records, by name or index.")
    task = Field(
        "classification",
        one_of("classification", "regression"),
        "Or `regression`, if the label is a quantity.",
    )
    group = Field[str | int](
        "", COLUMN, "The column that says whose record this is. A person's records stay together."
    )
    not_people = Field[tuple[str | int, ...] | None](
        None, _COLUMNS, "Columns that look like a repeated person's id, and are not one."
    )
    drop = Field[tuple[str | int, ...] | None](None, _COLUMNS, "Columns of a table to leave out.")
    categorical = Field[tuple[str | int, ...] | None](
        None, _COLUMNS, "Columns of a table to read as categories, though they hold numbers."
    )
    infer_types = Field(
        True,
        FLAG._replace(describes_data=True),
        "Recognizes a table's dates, codes and limits, merges words that differ only in case, and "
        "refuses extreme values. With False, a column is either numbers or categories, as written.",
    )
    min_people = Field(
        10,
        COUNT._replace(describes_data=True),
        "A category or class is published only if so many people hold it, or without `data.group`, "
        "so many rows. Rarer categories are pooled.",
    )
    stratify = Field(
        False, FLAG, "Gives each set its share of each class, or of each tenth of the targets."
    )
    header = Field[bool | None](
        None, FLAG, "Whether a table's first row names its columns. By default it is detected."
    )
    encoding = Field[str | None](
        None, TEXT, "A text file's encoding, such as `cp1251`, for when the guess is wrong."
    )
    standardize = Field[bool | None](
        None, FLAG, "Whether to scale numeric columns other than 0/1 ones. By default they are."
    )
    image_size = Field[int | None](
        None,
        COUNT,
        "Resizes images to this square. By default they get a pretrained model's size, or else the "
        "most common one.",
    )
    dir = Field[str | None](None, TEXT, "Where prepared TFDS sets are, if not in TFDS's folder.")
    text = Field[str | None](
        None,
        TEXT,
        "The field or column with the texts, the chats or the answers, by default `text` or a "
        "usual name for those. With `data.label`, a classifier is trained on them.",
    )
    prompt = Field[str | None](
        None, TEXT, "The field or column with the prompts, on which no loss is taken."
    )
    separator = Field[str | None](
        None,
        TEXT._replace(describes_data=True),
        "A line that ends a text, in plain files that hold many.",
    )
    length = Field[int | None](
        None,
        COUNT,
        "The most tokens that are kept of a text. By default a pretrained model reads whole texts "
        "up to its own limit, and any other model 64 bytes.",
    )
    tokenizer = Field[str | None](
        None,
        TEXT,
        "A folder with a tokenizer or a chat template, in place of the pretrained model's. By "
        "default a fine-tune gets its own.",
    )
    verbatim = Field(
        True,
        FLAG._replace(describes_data=True),
        "Reads chats, and a pretrained model's texts, as `transformers` and TRL do. With False, "
        "texts are trimmed and follow a start token, and a chat has only its messages' text.",
    )
    sample = Field[int | None](
        None, COUNT, "Audits a random sample: the shares below are of at most so many records."
    )
    pool = Field(0.6, SIZE, "The size of the audited set. Each model trains on half of it.")
    reference = Field(0.2, SIZE, "The size of the set of known non-members.")
    test = Field[float | None](None, SIZE, "The size of the test set, by default the rest.")
    validation = Field(
        0.2, SIZE, "The part of the reference set that nothing trains on, for a search's attacks."
    )


class ModelFields(Section):
    prefix = "model."

    name = Field[str | None](
        None,
        TEXT,
        "By default `mlp` for features, `cnn` for images, `gpt2` for texts and `bert` for labeled "
        "texts. Tables can also take `squashed_mlp`, and images `airbench`, `resnet18` or `vit`.",
    )
    module = Field[Any]("", ANYTHING, "Your own Flax module, in place of `model.name`.", True)
    pretrained = Field[str | None](
        None,
        TEXT,
        "A model on the Hugging Face hub, as `NAME` or `NAME@REVISION`, or its folder, in place of "
        "`model.name`.",
    )
    lora_rank = Field[int | None](
        None,
        WHOLE,
        "Trains adapters of this rank and any new head, and nothing else. With 0, only the head.",
    )
    lora_targets = Field[tuple[str, ...] | None](
        None,
        NAMES,
        "The layers that get an adapter, named as in PEFT. By default the query and value "
        "projections, or in a ResNet, the last stage's 3 × 3 convolutions.",
    )
    lora_scale = Field[float | None](
        None, POSITIVE, "The factor on an adapter's output, PEFT's `lora_alpha / r`. By default 1."
    )
    sentence_pooling = Field[bool | None](
        None,
        FLAG,
        "By default a sentence encoder pools as its own files say. With False, it gets the head of "
        "`AutoModelForSequenceClassification`.",
    )
    trainable = Field[tuple[str, ...] | None](
        None,
        NAMES,
        "If set, only weights whose path contains one of these are trained, scored and masked.",
    )
    norm = Field[str | None](
        None,
        one_of("batch", "group"),
        "By default `group` for `cnn`, and `batch` for `airbench` and `resnet18`.",
    )
    width = Field[int | None](None, COUNT, "By default 192 for `vit`, and else 128.")
    depth = Field[int | None](None, COUNT, "The blocks: by default 6 for `vit`, and else 2.")
    heads = Field[int | None](None, COUNT, "The attention heads of a transformer, by default 4.")
    patch = Field[int | None](None, COUNT, "The side of a patch for `vit`, by default 4.")
    widths = Field[tuple[int, ...] | None](
        None,
        WIDTHS,
        "By default (256, 128) for `mlp`, (16, 32) for `cnn`, (32, 64, 64) for `airbench`, and "
        "(64, 128, 256, 512) for `resnet18`.",
    )
    dtype = Field[str | None](
        None,
        one_of("float32", "bfloat16"),
        "The type of the arithmetic: `float32` by default, or `bfloat16`. Weights stay float32.",
    )


class TrainFields(Section):
    prefix = "train."

    epochs = Field(30, WHOLE, "How long the base model trains.")
    batch_size = Field(100, COUNT, "How many records a step takes.")
    learning_rate = Field(0.05, POSITIVE, "The first learning rate of a cosine schedule.")
    learning_rate_cuts = Field[tuple[float, ...] | None](
        None,
        SHARES,
        "In place of the cosine, divides the learning rate by 10 at these shares of a training.",
    )
    optimizer = Field[Any]("sgd", ANYTHING, "`muon`, an optax optimizer's name, or your own.", True)
    momentum = Field(0.9, FRACTION, "The momentum of `sgd` or `muon`.")
    weight_decay = Field(
        5e-4, AMOUNT, "The weight decay of a named optimizer. `muon` decays only matrices."
    )
    class_weights = Field[Any](
        "none",
        ANYTHING,
        "`balanced` gives every class the same total weight. Or name them, as in `yes:5,no:1`.",
    )
    augment = Field(
        False, FLAG, "Crops and flips images, and queries their mirror images in the audit."
    )


class ScoreFields(Section):
    prefix = "score."

    name = Field[Any]("privacy", ANYTHING, "The score that ranks weights, or your own.", True)


class RewindFields(Section):
    prefix = "rewind."

    rate = Field(0.05, FRACTION, "The share of the weights that are rewound.")
    directions = Field[int | None](
        None,
        WHOLE,
        "How many directions `spectral` keeps, in all layers together. By default 24 for each "
        "layer, or with more classes, as many as those.",
    )
    train = Field(
        "rest",
        one_of("rest", "critical", "all"),
        "Whether the `rest` of the weights are then fine-tuned, the `critical` ones, or `all`.",
    )
    base_defense = Field[Any](
        None,
        ANYTHING,
        "A defense with which the model trains before it is rewound. In `protect`, that model is "
        "the one from before, and a checkpoint is taken to have had this defense.",
        True,
    )
    to_epoch = Field[int | None](
        None,
        WHOLE,
        "Rewinds to the base model's weights after this epoch, which have seen the members. By "
        "default 0, the initial weights.",
    )
    distance = Field[float | None](
        None, FRACTION, "How much of the way back the weights go. By default 1, all of it."
    )
    granularity = Field[str | None](
        None,
        one_of(*GRANULARITIES),
        "By default each `weight` is chosen alone. `neuron` chooses whole neurons, and `layer` the "
        "same share of each layer.",
    )
    repeats = Field[int | None](
        None,
        Rule(int, "a whole number from 1 to 100", lambda n: 1 <= n <= 100),
        "How many times a model is scored, rewound and fine-tuned, by default once.",
    )
    start_from = Field[str | None](
        None, TEXT, "The name of an arm whose models take the place of the base models."
    )
    reset = Field[Any](
        None,
        ANYTHING,
        "Your own function in place of the rewinding. It takes `given`, and returns the new "
        "weights and those to freeze.",
        True,
    )


class FinetuneFields(Section):
    prefix = "finetune."

    epochs = Field(10, WHOLE, "How long every arm but the base trains.")
    batch_size = Field[int | None](None, COUNT, "By default, as in `train`.")
    learning_rate = Field[float | None](None, POSITIVE, "By default, as in `train`.")
    data = Field(
        "members",
        one_of("members", "reference"),
        "Or `reference`, to fine-tune on known non-members. Arms from scratch do not inherit it.",
    )
    defense = Field[Any]("ccl", ANYTHING, "A defense's name, or your own.", True)


class AuditFields(Section):
    prefix = "audit."

    models = Field(
        16, _MODEL_COUNT, "How many models each arm trains: an even number from 4 to 10,000."
    )
    canaries = Field(
        0.0,
        SIZE,
        "A share of the pool, or a count. The rate at 1% FPR needs canaries × models ≥ 2,000.",
    )
    forget = Field[str | float](
        "",
        _SIZE_OR_FILE,
        "The records that arms with `forget=True` [are to forget](../how-to/forgetting.md): a "
        "share of the pool, a count, or a file with one id on each line.",
    )
    candidates = Field(255, COUNT, "How many random secrets a planted one is ranked among.")
    attacks = Field[tuple[Any, ...] | None](
        None,
        ATTACK_LIST,
        "Attacks' names, or your own attacks. By default all that apply run, and `default` stands "
        "for those in a list. A query that no listed attack reads is not made.",
        True,
    )
    by = Field[tuple[str | int, ...] | None](
        None,
        _COLUMNS,
        "Columns of a table by whose values leakage is reported, as it always is by class.",
    )
    sensitive = Field[tuple[str | int, ...] | None](
        None,
        _COLUMNS,
        "Columns of a table or an array whose values [an attacker tries to infer]"
        "(../how-to/privacy-review.md#hidden-attributes).",
    )
    spans = Field[str | None](
        None,
        Rule(str, r"a regular expression, such as '\d{10}'", _is_pattern),
        "A regular expression for the private parts of a text, which [an attacker tries to extract]"
        "(../how-to/privacy-review.md#extraction). By default that is a text's end.",
    )
    temperature = Field(1.0, POSITIVE, "The temperature at which that attacker samples.")
    top_k = Field[int | None](None, COUNT, "If set, it samples among so many likeliest tokens.")
    top_p = Field[float | None](
        None, FRACTION, "If set, it samples among the likeliest tokens that have this share in all."
    )
    utility = Field[str | None](
        None,
        TEXT,
        "The measure that verdicts and budgets use: `accuracy`, `balanced_accuracy`, `auroc` or "
        "`log_loss`; for a regression `rmse` or `r2`; for texts `perplexity` or `accuracy`. By "
        "default it is the first. `strict` holds both `auroc` and `log_loss`, or `rmse`.",
    )
    shadows = Field[int | None](None, COUNT, "The shadow models for each target, by default all.")
    resamples = Field(
        500,
        Rule(int, "at least 100 and at most 100,000", lambda n: 100 <= n <= 100_000),
        "The bootstrap draws for the intervals, from 100 to 100,000.",
    )
    white_box = Field(False, FLAG, "Also attacks each arm through its weights and its mask.")
    label_only = Field(
        False,
        FLAG,
        "Adds the label-only attack on every arm. By default only arms that mask their outputs "
        "face it. It is not for texts.",
    )
    clean_utility = Field(
        False,
        FLAG,
        "Trains every arm a second time with the canaries' true labels, and judges accuracy by "
        "those models. It doubles the training, and does nothing without canaries or for texts.",
    )
    entanglement = Field(
        False, FLAG, "Scores every arm's finished models, to tell how entangled each is."
    )
    claims = Field(False, FLAG, "Judges the paper's claims.")
    questions = Field(
        True,
        FLAG,
        "With `audit.claims`, also runs the paper's open questions. They train four models three "
        "more times, and take one seed.",
    )


class FrontierFields(Section):
    prefix = "frontier."

    budget = Field[float | None](
        None,
        Rule(float, "from 0 to 100 points", lambda x: 0 <= x <= 100),
        "If set, a search picks the least leaky arm that loses at most so much utility: "
        "percentage points, or for log loss and RMSE, percent of the baseline's. If no arm is "
        "the baseline, the most useful one is.",
    )
    max_auc = Field[float | None](
        None,
        Rule(float, "from 50 to 100 points", lambda x: 50 <= x <= 100),
        "The highest AUC that a search's choice may have, in points. By default it must leak "
        "clearly less than the baseline. A study of one arm is held to it in every group.",
    )
    goal = Field(
        "average",
        one_of("average", "worst_group", "auto"),
        "Whose leakage a search lowers: that of the `average` record, or of the `worst_group` "
        "among the classes and `audit.by`. `auto` takes that if the baseline has a group that is "
        "far worse off.",
    )
    public_reference = Field(
        False,
        FLAG,
        "Set it if the reference records are public. Only then does a search try the arms that "
        "train on those, and so expose them.",
    )
    tolerance = Field(
        0.0,
        AMOUNT,
        "Among the arms within so many points of the least AUC, a search takes the most useful.",
    )


class RunFields(Section):
    prefix = "run."

    devices = Field[int | None](
        None, COUNT, "How many devices a host uses. By default it follows from free memory."
    )
    models_per_device = Field[int | None](
        None, COUNT, "How many models a device takes in a group. Neither field changes the models."
    )


class Sections(Section):
    """All the fields, as in `settings.train.epochs`."""

    seed = Field(0, WHOLE, "Decides the splits, and all that is random about a study's models.")

    def __init__(self, read: Callable[[str], Any]):
        super().__init__(read)
        self.data = DataFields(read)
        self.model = ModelFields(read)
        self.train = TrainFields(read)
        self.score = ScoreFields(read)
        self.rewind = RewindFields(read)
        self.finetune = FinetuneFields(read)
        self.audit = AuditFields(read)
        self.frontier = FrontierFields(read)
        self.run = RunFields(read)


def _settings_of(
    components: Mapping[str, type[Component]], prefix: str, *, defaults: bool
) -> list[Field[Any]]:
    """Makes a config field of each setting that some of the built-in components have."""
    owners: dict[str, dict[str, dataclasses.Field[object]]] = {}
    for name, component in components.items():
        for setting in setting_fields(component):
            owners.setdefault(setting.name, {})[name] = setting
    fields = []
    for key, settings in owners.items():
        first = next(iter(settings.values()))
        meaning = f"A setting of {', '.join(f'`{name}`' for name in settings)}."
        default = first.default if defaults else None
        fields.append(Field(default, rule_of(first), meaning, path=prefix + key))
    return fields


#: By path. A defense's settings have no shared default, since α means something else to each.
FIELDS: dict[str, Field[Any]] = {
    field.path: field
    for field in (
        *Sections.fields(),
        *DataFields.fields(),
        *ModelFields.fields(),
        *TrainFields.fields(),
        *ScoreFields.fields(),
        *_settings_of(SCORES, ScoreFields.prefix, defaults=True),
        *RewindFields.fields(),
        *FinetuneFields.fields(),
        *_settings_of(DEFENSES, FinetuneFields.prefix, defaults=False),
        *AuditFields.fields(),
        *FrontierFields.fields(),
        *RunFields.fields(),
    )
}
