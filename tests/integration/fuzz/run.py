"""Runs one target under a coverage-guided fuzzer for a given time, or replays inputs."""

import argparse
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

from tests.integration.fuzz.targets import TARGETS, load, run_seeds

_CACHE = Path(__file__).parents[3] / ".fuzz_cache"
_STARTING_INPUTS = 100
_LONGEST_INPUT = 2048
_HANG_SECONDS = 30


def main():
    parser = argparse.ArgumentParser("python -m tests.integration.fuzz.run", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--seconds", type=int, default=60, help="how long to fuzz (default: 60)")
    what.add_argument("--seed", type=int, help="replay the input of this seed")
    what.add_argument("--replay", type=Path, nargs="+", metavar="FILE", help="replay these inputs")
    arguments = parser.parse_args()
    if arguments.seconds < 1:
        parser.error("--seconds must be 1 or more")  # To libFuzzer, 0 means for ever.
    os.environ["JAX_PLATFORMS"] = "cpu"
    warnings.filterwarnings("error", module="coordsvc")
    if arguments.seed is not None:
        print(dict(run_seeds(arguments.target, [arguments.seed])))
    elif arguments.replay:
        target, happened = load(arguments.target), Counter()
        for path in arguments.replay:
            happened.update(target(path.read_bytes()))
        print(dict(happened))
    else:
        _fuzz(arguments.target, arguments.seconds)


def _fuzz(name, seconds):
    try:
        import atheris
    except ImportError:
        sys.exit("the fuzzer needs atheris; run: pip install --editable '.[fuzz]'")
    with atheris.instrument_imports(include=list(TARGETS[name].watched)):
        target = load(name)
    corpus = _CACHE / name
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in range(_STARTING_INPUTS):
        (corpus / f"seed-{seed}").write_bytes(TARGETS[name].sample(seed)[:_LONGEST_INPUT])
    flags = {
        "max_total_time": seconds,
        "max_len": _LONGEST_INPUT,
        "timeout": _HANG_SECONDS,
        "artifact_prefix": f"{corpus}-",
        "print_final_stats": 1,
    }

    def try_input(data):
        target(data)

    atheris.Setup([sys.argv[0], str(corpus), *(f"-{k}={v}" for k, v in flags.items())], try_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
