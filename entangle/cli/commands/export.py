"""`entangle export`, which writes a finished model for use without Entangle."""

from collections.abc import Sequence

from entangle.cli.common import required_path
from entangle.cli.flags import define, parse
from entangle.errors import UsageError
from entangle.release.model import load


def command(arguments: Sequence[str]) -> bool:
    """entangle export FOLDER --output=DIR

    Writes the model in FOLDER in a form that runs without Entangle, with its preprocessing.
      --format=NAME             onnx or stablehlo; by default onnx, if that extra is installed
      --example=ROWS            some records, if FOLDER does not record their shape
      --module=PACKAGE:NAME     your own Flax module, if the model was made with one
      --defense=PACKAGE:NAME    your own defense, if it changes the model's outputs
    """
    values = define(output=str, format=str, example=str, module=str, defense=str)
    folders = parse(values, arguments, positional=1)
    if not folders:
        raise UsageError("The model's folder is missing. Run: entangle export FOLDER --output=DIR")
    output = required_path(values, "output")
    model = load(folders[0], module=values.module, defense=values.defense)
    file = model.export(output, format=values.format, example=values.example)
    print(f"Wrote {file}. To use it, see {output / 'README.md'}")
    return True
