"""`python -m census`: judge every class, print the figures, and exit with 1 if they fall short."""

import argparse
import warnings

import transformers
from rich.console import Console
from rich.progress import track

from census.classes import named_like_ffns
from census.judging import judge
from census.report import report, shortfalls


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m census")
    parser.add_argument("names", nargs="*", help="judge only the classes whose name has one")
    names = parser.parse_args().names
    classes = [
        one for one in named_like_ffns() if not names or any(name in one.name for name in names)
    ]
    if not classes:
        parser.error("no class has such a name")
    # Shrunken configs make the libraries warn about token ids and rotary embeddings.
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    results = [judge(one) for one in track(classes, "Judging", console=Console(stderr=True))]
    print(report(results))
    return 1 if shortfalls(results) else 0


raise SystemExit(main())
