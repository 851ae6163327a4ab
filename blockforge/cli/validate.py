"""Check every spec in these files and folders, and report all problems. Needs no MLX."""

import os
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from blockforge.cli.arguments import add_naming_arguments, existing_path
from blockforge.cli.reports import FORMATS
from blockforge.cli.terminal import counted, note, progress
from blockforge.config.checking import ConfigFile
from blockforge.config.diagnostics import ConfigError, Diagnostic
from blockforge.config.parsed_file import SUFFIXES
from blockforge.errors import BlockforgeError, Problem, UsageError
from blockforge.spec import Spec

EXAMPLES = """\
blockforge validate configs/
blockforge validate model.yaml --key model.mlp --strict --format github
blockforge validate model.yaml --checkpoint ckpt/ --prefix model.layers.0.mlp"""

_NOT_CONFIGS = ("node_modules", "site-packages", "__pycache__")

CheckpointCheck = Callable[[Mapping[str, Spec]], Mapping[str, list[Problem]]]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=existing_path, metavar="PATH", help="YAML or JSON, or a folder")
    add("--key", metavar="K", help="where the specs are, such as model.mlp or layers.*.mlp")
    add("--strict", action="store_true", help="fail on warnings too")
    add("--format", choices=FORMATS, default="text", help="github prints inline annotations")
    add(
        "--skip-unrelated",
        action="store_true",
        help="pass over files with nothing like a spec in them, as a hook on all files must",
    )
    add("--checkpoint", metavar="DIR", help="also check names and shapes, from its headers alone")
    add_naming_arguments(parser)


def run(args: Namespace) -> int:
    with progress("validating") as relabel:
        validation = _Validation(args, relabel)
        for path in dict.fromkeys(args.paths):
            validation.add_path(path)
    diagnostics = list(dict.fromkeys(validation.diagnostics))
    FORMATS[args.format](diagnostics)
    errors = sum(diagnostic.severity == "error" for diagnostic in diagnostics)
    warned = len(diagnostics) - errors
    fails = bool(errors or (warned and args.strict))
    found = [counted(n, noun) for n, noun in ((errors, "error"), (warned, "warning")) if n]
    checked = f"{counted(validation.specs, 'spec')} in {counted(validation.files, 'file')}"
    note(f"{checked}: {', '.join(found) or 'no problems'}", "error" if fails else "good")
    return int(fails)


class _Validation:
    def __init__(self, args: Namespace, relabel: Callable[[str], None]) -> None:
        self.diagnostics: list[Diagnostic] = []
        self.specs = self.files = 0
        self._args, self._relabel = args, relabel
        self._against_checkpoint = _checkpoint_check(args)
        self._holds_spec: dict[str, bool] = {}

    def add_path(self, path: Path) -> None:
        if not path.is_dir():
            self._add_file(str(path), in_folder=False)
        elif not sum(self._add_file(file, in_folder=True) for file in _config_files(path)):
            where = f" at {self._args.key!r}" if self._args.key else ""
            message = f"no YAML or JSON file in this folder holds a spec{where}"
            self.diagnostics.append(Diagnostic(str(path), 1, 1, "error", "no-spec", message))

    def _add_file(self, name: str, in_folder: bool) -> bool:
        """Whether the file holds a spec, or might if it could be read."""
        if not self._holds_spec.get(name):
            self._relabel(f"validating: {counted(self.files, 'file')}")
            self._holds_spec[name] = self._check(name, in_folder)
            self.files += self._holds_spec[name]
        return self._holds_spec[name]

    def _check(self, name: str, in_folder: bool) -> bool:
        must_hold_spec = not (in_folder or self._args.skip_unrelated)
        try:
            file = ConfigFile(name, self._args.key, must_hold_spec)
        except ConfigError as error:
            self.diagnostics += error.diagnostics
            return True
        specs, diagnostics = file.check()
        for spec_name, problems in self._against_checkpoint(specs).items():
            diagnostics += file.diagnostics_for(spec_name, problems)
        self.diagnostics += diagnostics
        self.specs += len(file.names)
        if file.names:
            return True
        if must_hold_spec:
            self.diagnostics.append(file.no_spec_error())
            return True
        if not self._args.key and (misplaced := file.misplaced_spec_error()):
            self.diagnostics.append(
                misplaced._replace(severity="warning") if in_folder else misplaced
            )
        return False


def _config_files(folder: Path) -> Iterator[str]:
    """The YAML and JSON files, sorted, except in hidden folders and installed packages."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(one for one in folders if one[0] != "." and one not in _NOT_CONFIGS)
        for name in sorted(names):
            file = os.path.join(parent, name).removeprefix(f".{os.sep}")
            # A broken link is reported. A pipe would never end, so it is passed over.
            is_file = os.path.isfile(file) or not os.path.exists(file)
            if name.lower().endswith(SUFFIXES) and name[0] != "." and is_file:
                yield file


def _checkpoint_check(args: Namespace) -> CheckpointCheck:
    if args.checkpoint is None:
        if args.prefix or args.layout or args.adapter:
            raise UsageError("--prefix, --layout and --adapter need --checkpoint")
        return lambda specs: {}
    from blockforge.checkpoint.model import OpenModel
    from blockforge.checkpoint.validation import checkpoint_problems
    from blockforge.formats.adapters.adapted import NoFFNChangedWarning
    from blockforge.formats.opening import open_tensors

    model = OpenModel(open_tensors(args.checkpoint, args.adapter))

    def check(specs: Mapping[str, Spec]) -> Mapping[str, list[Problem]]:
        if not specs:
            return {}
        distinct, first = list(dict.fromkeys(specs.values())), next(iter(specs))
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", NoFFNChangedWarning)
                found = checkpoint_problems(distinct, model, args.prefix, args.layout)
        except UsageError:
            raise
        except BlockforgeError as error:
            return {first: [Problem((), "bad-checkpoint", str(error))]}
        problems = dict(zip(distinct, found, strict=True))
        by_name = {name: [*problems[spec]] for name, spec in specs.items()}
        for warning in caught:
            if warning.category is NoFFNChangedWarning:
                by_name[first].append(Problem((), "no-effect", str(warning.message), "warning"))
            else:
                warnings.warn(warning.message, stacklevel=1)
        return by_name

    return check
