"""Runs a study: python experiments/main.py --config=configs/quickstart.py --workdir=DIR"""

import sys

from entangle import cli

if __name__ == "__main__":
    cli.main(["run", *sys.argv[1:]])
