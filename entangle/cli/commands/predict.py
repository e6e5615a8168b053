"""`entangle predict`, which uses a finished model on new records."""

from collections.abc import Sequence

from entangle import files
from entangle.cli.common import required_path, use_compilation_cache
from entangle.cli.flags import define, parse
from entangle.errors import UsageError
from entangle.messages import counted
from entangle.release import predictions
from entangle.release.model import load


def command(arguments: Sequence[str]) -> bool:
    """entangle predict FOLDER ROWS --output=FILE.csv

    Predicts each row of a table, each image or each text with the model in FOLDER. The file has
    a line for each, in order: the prediction in your own labels, and then the probabilities.
      --module=PACKAGE:NAME     your own Flax module, if the model was made with one
      --defense=PACKAGE:NAME    your own defense, if it changes the model's outputs
    """
    values = define(output=str, module=str, defense=str)
    paths = parse(values, arguments, positional=2)
    if len(paths) < 2:
        raise UsageError("A path is missing. Run: entangle predict FOLDER ROWS --output=FILE.csv")
    output = required_path(values, "output")
    use_compilation_cache()
    model = load(paths[0], module=values.module, defense=values.defense)
    count = predictions.write_csv(model, files.local_path(paths[1]), output)
    print(f"Wrote {counted(count, 'prediction')} to {output}")
    return True
