"""The command line."""

import argparse
import fnmatch
from pathlib import Path

from benchmarks.suite.cases import BY_DEFAULT, CASES, DEFAULT_SETS, SETS
from benchmarks.suite.cases.drawn import DRAWN
from tensorwire._base.settings import byte_count


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, not {text}")
    return int(text)


def ranks(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError(f"expected 2 or more, not {text}")
    return int(text)


def size(text: str) -> int:
    if byte_count(text) < 4 or byte_count(text) % 4:
        raise argparse.ArgumentTypeError(f"arrays are float32, so {text} must be a multiple of 4")
    return byte_count(text)


def _listing(title: str) -> str:
    lines = (f"  {name:28}{case.summary}" for name, case in SETS[title].items())
    return "\n".join([f"{title} ({'default' if title in DEFAULT_SETS else 'on request'}):", *lines])


def _matching(word: str) -> list[str]:
    return list(BY_DEFAULT if word == "default" else SETS.get(word) or fnmatch.filter(CASES, word))


def read() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.suite",
        description="Measure tensorwire beside its peers, print Markdown tables, save the samples.",
        epilog="\n\n".join(map(_listing, SETS)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", help="cases, patterns such as 'bulk*', the sets below, or `default`")
    add("--sizes", nargs="+", type=size, help="instead of each case's own, such as 300000 5MiB")
    add("--ranks", nargs="+", type=ranks, help="for collectives on one host, such as 3 8")
    add("--buffers", type=positive, default=1, help="arrays to rotate over (default: 1)")
    add("--rounds", type=positive, help="turns for each library (default: 7 in most cases)")
    add("--turn-ms", type=positive, default=30, help="the timed part of a turn (default: 30)")
    add("--folder", type=Path, default=Path("build/bench"), help="where rivals are installed")
    add("--save", type=Path, metavar="JSON", help="for the samples (default: FOLDER/results.json)")
    add("--load", nargs="+", type=Path, metavar="JSON", help="measure nothing; report these runs")
    add("--plot", type=Path, metavar="PNG", help="draw messages, collectives and hosts here")
    add("--skip-missing", action="store_true", help="a case that lacks what it needs is no failure")
    arguments = parser.parse_args()
    words = arguments.cases or ["*" if arguments.load else "default"]
    matches = {word: _matching(word) for word in words}
    for word in (word for word, names in matches.items() if not names):
        parser.error(f"no case matches {word!r}; --help lists them")
    arguments.cases = [name for name in CASES if any(name in found for found in matches.values())]
    if arguments.plot and not DRAWN.intersection(arguments.cases):
        parser.error(f"--plot needs one of the cases {', '.join(sorted(DRAWN))}")
    arguments.folder = arguments.folder.resolve()
    return arguments
