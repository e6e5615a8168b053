"""Whole commands with nothing cached, beside the same commands of an earlier commit."""

import argparse
import subprocess
import tarfile
import tempfile
from pathlib import Path

from timing import Run, python

ROOT = Path(__file__).resolve().parents[2]


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        earlier = _checked_out(options.against, folder)
        here = {"PYTHONPATH": str(Path(__file__).parent)}
        python("-c", f"import attacks; attacks.save({name!r} + '/outputs.npz')", **here)
        commands = {
            "quick start": ["run", "--config=configs/quickstart.py"],
            "audit": ["audit", folder / "outputs.npz"],
        }
        if options.hospital:
            fields = {"source": Path(options.hospital).resolve()}
            fields |= {"label": "admitted", "group": "patient_id"}
            flags = [f"--config.data.{field}={value}" for field, value in fields.items()]
            commands["table"] = ["run", "--config=configs/table.py", *flags]
        else:
            print("The search `table` needs --hospital.")
        for label, arguments in commands.items():
            then = _cold(earlier, arguments, folder)
            now = _cold(ROOT, arguments, folder)
            print(
                f"{label:12}{now.seconds:6.1f} s, {now.gigabytes:.2f} GB. {options.against}: "
                f"{then.seconds:.1f} s, {then.gigabytes:.2f} GB, "
                f"{then.seconds / now.seconds:.2f}× as long",
                flush=True,
            )


def _checked_out(commit: str, folder: Path) -> Path:
    archive = folder / "earlier.tar"
    subprocess.run(["git", "archive", f"--output={archive}", commit], cwd=ROOT, check=True)
    with tarfile.open(archive) as files:
        files.extractall(folder / "earlier", filter="data")
    return folder / "earlier"


def _cold(checkout: Path, arguments: list[object], scratch: Path) -> Run:
    """Python's bytecode is compiled first, as an installation would have done."""
    python("-m", "compileall", "-q", checkout / "entangle")
    folder = tempfile.mkdtemp(dir=scratch)
    line = "-m", "entangle", *arguments, f"--workdir={folder}/run"
    return python(*line, cwd=checkout, ENTANGLE_CACHE=f"{folder}/cache")
