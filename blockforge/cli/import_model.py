"""Print the spec of one layer's FFN, as YAML, from a released model's config."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from blockforge.checkpoint.plan import naming
from blockforge.cli.terminal import emit, note
from blockforge.config.writing import spec_to_yaml
from blockforge.families.importing import Imported, import_block
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import find_folder
from blockforge.sources.model_config import require_config
from blockforge.spec import Spec

EXAMPLES = """\
blockforge import config.json > ffn.yaml
blockforge import google/flan-t5-small --stack decoder --residual
blockforge import ERNIE-4.5-21B-A3B/ --layer 1"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a config.json, Meta's params.json, a folder or a Hub id"
    )
    parser.add_argument(
        "--layer", type=int, metavar="N", help="counted from 0; needed where the layers differ"
    )
    parser.add_argument(
        "--stack", metavar="S", help="encoder (default) or decoder; for LTX-2, video or audio"
    )
    parser.add_argument(
        "--residual", action="store_true", help="include the norm and the skip connection"
    )


def run(args: Namespace) -> int:
    config = require_config(find_folder(args.model))
    with naming(config.label):
        imported = import_block(config.data, args.layer, args.stack, args.residual)
    spec = _as_stored(imported, args.model)
    if (config.data.get("dtype") or config.data.get("torch_dtype")) == "float16":
        spec = spec.replace(dtype="float16").replace(dtype=None)  # T5 gains its `out_dtype`
    layers = f"all {imported.layers} layers" if args.layer is None else f"layer {args.layer}"
    stack = args.stack or next(iter(imported.stacks), None)
    origin = [config.label, imported.family, stack, layers]
    emit(spec_to_yaml(spec, comment=", ".join(filter(None, origin))).rstrip("\n"))
    if stack and not args.stack:
        note(f"this is the {stack} stack; for another, use --stack {imported.stacks[1]}")
    if not imported.layer.values.states(imported.layer.entry["dim"]):
        note(f"the config does not give the model's width, so {spec.dim} is the family's default")
    return 0


def _as_stored(imported: Imported, model: str) -> Spec:
    """With the quantization and the norm offset of the weights, where they are in the folder."""
    entry = imported.layer.entry
    may_store_offset = "offset_stored_with" in entry or "offset_stored_with_conv" in entry
    has_offset = may_store_offset and imported.spec.type == "residual"
    depends_on_weights = has_offset or "quantization" in imported.config
    if not depends_on_weights or not any(Path(model).glob("*.safetensors")):
        return imported.spec
    checkpoint = Checkpoint(model)
    names = checkpoint.names
    with naming(checkpoint.label):
        return imported.locate(names, lambda name: checkpoint.entry(name).shape)[0]
