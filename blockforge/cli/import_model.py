"""Print the spec of one layer's FFN, or of all of them, as YAML, from a model's config."""

from argparse import ArgumentParser, Namespace

from blockforge.checkpoint.describing import describe_layer, describe_model
from blockforge.checkpoint.mismatches import errors_about
from blockforge.checkpoint.model import OpenModel
from blockforge.cli.terminal import complain, emit, note
from blockforge.config.writing import to_yaml
from blockforge.errors import UsageError
from blockforge.families.choosing import choose_layer
from blockforge.families.layers import ModelLayer
from blockforge.sources.checkpoint import Checkpoint

EXAMPLES = """\
blockforge import config.json > ffn.yaml
blockforge import google/flan-t5-small --stack decoder --residual
blockforge import ERNIE-4.5-21B-A3B/ --all > model.yaml"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a config.json, Meta's params.json, a folder or a Hub id")
    add("--all", action="store_true", help="each distinct FFN, with its layers, prefix and layout")
    add("--layer", type=int, metavar="N", help="counted from 0; needed where the layers differ")
    add("--stack", metavar="S", help="encoder (default) or decoder; for LTX-2, video or audio")
    add("--residual", action="store_true", help="include the norm and the skip connection")


def run(args: Namespace) -> int:
    if args.all and (args.layer is not None or args.stack):
        raise UsageError("--all prints every layer of every stack; leave --layer and --stack out")
    model = OpenModel(Checkpoint(args.model))
    layer = _print_model(model, args) if args.all else _print_layer(model, args)
    if not layer.values.states(layer.entry["dim"]):
        dim = layer.values.resolve(layer.entry["dim"])
        note(f"the config does not give the model's width, so {dim} is the family's default")
    return 0


def _print_layer(model: OpenModel, args: Namespace) -> ModelLayer:
    config = model.require_config()
    with errors_about(config.label):
        layer = choose_layer(config.data, args.layer, args.stack, args.residual)
    stacks = list(layer.entry.get("stacks", ()))
    stack = args.stack or next(iter(stacks), None)
    count = layer.values.resolve(layer.entry["layers"])
    layers = f"all {int(count)} layers" if args.layer is None else f"layer {args.layer}"
    origin = ", ".join(filter(None, [config.label, layer.entry["name"], stack, layers]))
    emit(to_yaml(describe_layer(model, layer, args.residual).to_dict(), origin))
    if stack and not args.stack:
        note(f"this is the {stack} stack; for another, use --stack {stacks[1]}")
    return layer


def _print_model(model: OpenModel, args: Namespace) -> ModelLayer:
    stacks, left = describe_model(model, args.residual)
    layer = next(iter(model.stacks.values()))[0]
    comments = [f"{model.require_config().label}, {layer.entry['name']}"]
    if not model.has_weights:
        comments.append("A checkpoint may put more before each prefix, such as `model.`")
    emit(to_yaml(stacks, *comments, *(f"left out: {line}" for line in left)))
    for line in left:
        complain(f"left out: {line}", "warning")
    return layer
