"""Runs the benchmarks.

Without the real data, each trains on made-up records of the same shape. Keep the machine idle.
"""

import argparse
import subprocess
import sys

ON_CPU = ("commands", "studies", "mlp", "cnn", "airbench", "dp", "attacks", "location", "fashion")
ON_CPU += ("choices", "growth", "lora", "curves")
ON_ACCELERATORS = ("many_mlps", "resnet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ON_CPU + ON_ACCELERATORS)}")
    parser.add_argument("--location", help="Location30 as a CSV file")
    parser.add_argument("--cifar", help="CIFAR-10, as any data.source")
    parser.add_argument("--fashion", help="Fashion-MNIST, as any data.source")
    parser.add_argument("--hospital", help="the health survey as a CSV file")
    parser.add_argument("--against", default="19b274f", help="the commit to compare commands with")
    parser.add_argument("--plots", default="runs", help="the folder for the headline's plots")
    parser.add_argument("--choose", action="store_true", help="compare the headline's attacks")
    parser.add_argument("--smoke", action="store_true", help="train on very little, as a check")
    options = parser.parse_args()
    if len(options.names) == 1:
        return run(options.names[0], options)
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    has_accelerator = subprocess.check_output(probe, text=True).strip() != "cpu"
    flags = [argument for argument in sys.argv[1:] if argument not in options.names]
    for name in options.names or ON_CPU + ON_ACCELERATORS * has_accelerator:
        subprocess.run([sys.executable, __file__, name, *flags], check=True)  # No shared state.
    return None


def run(name: str, options: argparse.Namespace) -> None:
    print(f"\n## {name}", flush=True)
    if name in ("attacks", "studies", "growth", "lora"):
        return __import__(name).run()
    if name in ("location", "fashion"):
        return __import__("headline").run(name, options)
    if name in ("commands", "curves"):
        return __import__(name).run(options)
    import choices
    import training
    import workloads

    if name == "choices":
        return choices.run(*(workloads.build(each, options) for each in ("mlp", "cnn")))
    return training.run(workloads.build(name, options))


if __name__ == "__main__":
    main()
