"""Reads a prepared TensorFlow Datasets set, with neither TensorFlow nor the network."""

import dataclasses
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import PIL

from entangle.data.arrays import from_arrays, joined
from entangle.data.cache import cached
from entangle.data.dataset import Dataset, counting
from entangle.data.images.encoder import decode_images
from entangle.data.limits import require_memory
from entangle.errors import UsageError, unknown
from entangle.files import checksum, files_in
from entangle.messages import errors_naming, some

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo

_NAME = re.compile(r"[A-Za-z]\w*(/\w[\w.+-]*)?(:(\d+|\*)(\.(\d+|\*)){2})?")
_INSTALL = 'pip install ".[tfds]"'
_BATCH = 1024


def read_tfds(
    name: str,
    *,
    label: str | None = None,
    image_size: int | None = None,
    data_dir: str | None = None,
) -> Dataset:
    """Reads all the splits of a set prepared as array_record.

    The rules are in docs/reference/data.md.

    Args:
        name: `name[/config][:version]`.
        label: The feature with the classes. By default, the set's supervised label.
        image_size: The side of the square to resize to. By default, the most common size is kept.
        data_dir: The local folder of prepared sets. By default, the one TFDS uses.

    Raises:
        UsageError: If the set is not prepared, is damaged, or is not labeled records.
    """
    with errors_naming(f"tfds:{name}"):
        builder = _find_builder(name, data_dir)
        keys = _find_keys(builder.info, label)
        content = [(path.name, checksum(path)) for path in files_in(Path(builder.data_dir))]
        identity = ["tfds", PIL.__version__, image_size, keys, content]
        return cached(identity, lambda: _decode(builder, *keys, image_size))


def _find_builder(name: str, data_dir: str | None) -> "DatasetBuilder":
    if not _NAME.fullmatch(name):
        raise UsageError(
            "Write the source as tfds:name[/config][:version], such as tfds:cifar10. Community "
            "sets (namespace:name) are not read, because TFDS looks them up on the network."
        )
    data_dir = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" in data_dir:
        raise UsageError(f"{data_dir} is not local. Copy the set here, and set data.dir to it.")
    folder = Path(data_dir).expanduser().absolute()
    unprepared = UsageError(f"It is not prepared in {folder}. {_how_to_prepare(name, folder)}")
    try:
        # Unlike tfds.builder, this never falls back on the catalog, which asks GCS.
        from tensorflow_datasets.core import read_only_builder, registered
    except ImportError as error:
        raise UsageError(f"TFDS does not import ({error}). Run: {_INSTALL}") from error
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=str(folder))
    except registered.DatasetNotFoundError as error:
        raise unprepared from error
    except Exception as error:  # TFDS passes on whatever its JSON and protobuf parsers raise.
        raise _damaged(folder / name.partition(":")[0], error) from error
    if "array_record" not in {kind.value for kind in builder.info.available_file_formats()}:
        other = folder.with_name(f"{folder.name}_array_record")
        raise UsageError(
            f"The copy in {folder} is not in the array_record format. "
            + _how_to_prepare(name, other)
        )
    return builder


def _how_to_prepare(name: str, folder: Path) -> str:
    code = (
        f"import tensorflow_datasets as tfds; tfds.builder({name!r}, data_dir={str(folder)!r}, "
        "file_format='array_record').download_and_prepare()"
    )
    quoted = shlex.quote(code) if re.search(r'["$`!]', code) else f'"{code}"'
    return (
        f"Prepare it once, which needs the network:\n  {_INSTALL}\n  python -c {quoted}\n"
        "Then set data.dir to that data_dir."
    )


def _damaged(folder: object, error: Exception) -> UsageError:
    cause = str(error).strip().partition("\n")[0][:200]
    return UsageError(
        f"The files in {folder} are incomplete or damaged ({cause}). "
        "Delete that folder, and prepare the set again."
    )


def _find_keys(info: "DatasetInfo", label: str | None) -> tuple[str, str]:
    """Returns the names of the input feature and the label feature."""
    from tensorflow_datasets.core import features

    if not isinstance(info.features, features.FeaturesDict):
        raise UsageError("Its records have no named features. Save inputs and labels as an .npz.")
    names = sorted(info.features.keys())
    inputs, default = (info.supervised_keys or (None, "label"))[:2]
    if label is None and default not in names:
        raise UsageError(f"It names no label. Set data.label to one of {some(names, limit=30)}.")
    label = default if label is None else label
    if label not in names:
        raise unknown("data.label feature", label, names)
    if not isinstance(info.features[label], features.Tensor) or info.features[label].shape != ():
        raise UsageError(
            f"The feature {label!r} is not one class per record. "
            f"Set data.label to another of {some(names, limit=30)}."
        )

    def is_numbers(feature: features.FeatureConnector) -> bool:
        is_plain = type(feature) in (features.Tensor, features.Scalar)
        return is_plain and np.dtype(feature.np_dtype).kind in "biuf" and None not in feature.shape

    others = [name for name in ([inputs] if inputs else names) if name in names and name != label]
    images = [name for name in others if isinstance(info.features[name], features.Image)]
    usable = images or [name for name in others if is_numbers(info.features[name])]
    if len(usable) != 1:
        raise UsageError(
            f"Its input is not one image or one fixed-size array of numbers (the features are "
            f"{some(names, limit=30)}). Save the inputs and labels as an .npz or a table."
        )
    return usable[0], label


def _decode(
    builder: "DatasetBuilder", inputs_key: str, label_key: str, image_size: int | None
) -> Dataset:
    from tensorflow_datasets.core import decode, example_parser, features

    feature = builder.info.features[inputs_key]
    is_image = isinstance(feature, features.Image)
    if image_size is not None and not is_image:
        raise UsageError(f"The feature {inputs_key!r} is not an image. Unset data.image_size.")
    if is_image and feature.np_dtype == np.float32:
        raise UsageError(f"The images {inputs_key!r} hold floats. Save them as an .npz.")
    splits = sorted(builder.info.splits, key=lambda split: (split != "train", split))
    remedy = "Use a smaller set, or a machine with more memory."
    require_memory(2 * int(builder.info.dataset_size), "Reading the records", remedy)

    # Images stay encoded, so that they follow the same rules as those in a folder.
    decoders = {inputs_key: decode.SkipDecoding()} if is_image else None
    # Decoding the other features would be slow, and for some it needs TensorFlow.
    used = features.FeaturesDict({inputs_key: feature, label_key: builder.info.features[label_key]})
    parser = example_parser.ExampleParserNp(builder.info.features.get_serialized_info())
    records = {}
    for name, raw in _raw_records(builder, splits):
        parsed = parser.parse_example(raw)
        record = used.decode_example_np({key: parsed[key] for key in used}, decoders=decoders)
        records[name] = record[inputs_key], record[label_key]

    notices = joined(splits, "Joined the splits")
    rows = np.arange(len(records), dtype=np.int64)
    ids = np.array(list(records), str)
    labels = np.array([label for _, label in records.values()])
    classes = None
    if isinstance(builder.info.features[label_key], features.ClassLabel):
        classes = builder.info.features[label_key].names or None
        labeled = labels >= 0  # TFDS gives -1 where a test set's labels are secret.
        dropped = ids[~labeled].tolist()
        notices += counting("dropped_unlabeled", "Dropped {} with no label", "record", dropped)
        rows = rows[labeled]
        ids = ids[labeled]
        labels = labels[labeled]
    if not len(ids):
        raise UsageError(f"No record has a {label_key!r}. Set data.label to another feature.")

    values = {name: records[name][0] for name in ids.tolist()}
    if is_image:
        inputs, changes = decode_images(values, image_size)
        notices += changes
    else:
        inputs = np.stack(list(values.values()))
    dataset = from_arrays(inputs, labels, ids=ids, classes=classes)
    return dataclasses.replace(dataset, rows=rows).after(notices)


def _raw_records(builder: "DatasetBuilder", splits: list[str]) -> Iterator[tuple[str, bytes]]:
    from tensorflow_datasets.core.decode import DeserializeMethod

    try:
        for split in splits:
            source = builder.as_data_source(split, deserialize_method=DeserializeMethod.RAW_BYTES)
            # Reading records one by one is many times slower.
            for start in range(0, len(source), _BATCH):
                indices = list(range(start, min(start + _BATCH, len(source))))
                for index, raw in zip(indices, source.__getitems__(indices), strict=True):
                    yield f"{split}[{index}]", raw
    except (OSError, RuntimeError, ValueError, IndexError) as error:
        raise _damaged(builder.data_dir, error) from error
