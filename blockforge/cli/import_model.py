"""Print the spec of one layer's FFN, or of all of them, as YAML, from a model's config."""

import json
from argparse import ArgumentParser, Namespace

from blockforge.checkpoint.describing import describe_layer, describe_model
from blockforge.cli.terminal import complain, emit, note
from blockforge.config.writing import to_yaml
from blockforge.errors import UsageError
from blockforge.families.catalog import find_model
from blockforge.families.choosing import Layer
from blockforge.families.layers import ModelLayer, stacks_to_offer
from blockforge.layouts.key_map import key_map_of
from blockforge.layouts.location import Location
from blockforge.upstream.model import UpstreamModel

EXAMPLES = """\
blockforge import config.json > ffn.yaml
blockforge import google/flan-t5-small --stack decoder --residual
blockforge import ERNIE-4.5-21B-A3B/ --all > model.yaml
blockforge import openai/clip-vit-base-patch32 --stack vision"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a config.json or params.json, a GGUF file, a folder or a Hub id",
    )
    add("--all", action="store_true", help="each distinct FFN, with its layers, prefix and layout")
    add("--layer", type=int, metavar="N", help="counted from 0; needed where the layers differ")
    add("--stack", metavar="S", help="encoder, decoder, text, vision, audio, or another")
    add("--residual", action="store_true", help="include the norm and the skip connection")
    add("--trust-remote-code", action="store_true", help="run the model's own Python files")


def run(args: Namespace) -> int:
    if args.all and (args.layer is not None or args.stack):
        raise UsageError("--all prints every layer of every stack; leave --layer and --stack out")
    model = UpstreamModel(args.model, args.trust_remote_code)
    layer = _print_model(model, args) if args.all else _print_layer(model, args)
    if isinstance(layer, ModelLayer) and not layer.values.states(layer.entry["dim"]):
        dim = layer.values.resolve(layer.entry["dim"])
        note(f"the config does not give the model's width, so {dim} is the family's default")
    return 0


def _print_layer(model: UpstreamModel, args: Namespace) -> Layer:
    layer = model.choose(args.layer, args.stack, args.residual)
    spec, label = describe_layer(model, layer, args.residual), model.require_config().label
    if not isinstance(layer, ModelLayer):
        layers = "all layers" if args.layer is None else f"layer {args.layer}"
        origin = ", ".join(filter(None, [label, model.model_class, args.stack, layers]))
        advice = f"Without PyTorch, use {_call_that_loads(layer.usual_location())}"
        emit(
            to_yaml(
                spec.to_dict(),
                origin,
                "This spec was read off upstream's code.",
                advice,
                *_about_prefixes(model),
            )
        )
        return layer
    others = [name for name in stacks_to_offer(model.config) if name != layer.stack.name]
    stack = layer.stack.name if others else None
    count = layer.values.resolve(layer.entry["layers"])
    layers = f"all {int(count)} layers" if args.layer is None else f"layer {args.layer}"
    emit(
        to_yaml(
            spec.to_dict(), ", ".join(filter(None, [label, layer.entry["name"], stack, layers]))
        )
    )
    if others and not args.stack:
        note(f"this is the {stack} stack; for another, use --stack {' or '.join(others)}")
    return layer


def _print_model(model: UpstreamModel, args: Namespace) -> Layer:
    stacks, left = describe_model(model, args.residual)
    layer = next(iter(model.stacks.values()))[0]
    name = find_model(model.config)["name"] if isinstance(layer, ModelLayer) else model.model_class
    comments = [f"{model.require_config().label}, {name}"]
    if model.model_class:
        known = " and ".join(map(str, model.table_stacks)) if isinstance(layer, ModelLayer) else ""
        but = f", except those of {known}" if known else ""
        comments.append(f"These specs were read off upstream's code{but}.")
        comments.append(
            "Without PyTorch, give load_weights their prefix=, layout= and any key_map="
        )
    comments += [*_about_prefixes(model), *(f"left out: {line}" for line in left)]
    emit(to_yaml(stacks, *comments))
    for line in left:
        complain(f"left out: {line}", "warning")
    return layer


def _about_prefixes(model: UpstreamModel) -> list[str]:
    return (
        []
        if model.has_weights
        else ["A checkpoint may put more before each prefix, such as `model.`"]
    )


def _call_that_loads(location: Location) -> str:
    arguments = [f"prefix={json.dumps(location.prefix)}", f'layout="{location.layout.name}"']
    if key_map := key_map_of(location):
        pairs = (f"{json.dumps(k)}: {v and json.dumps(v)}" for k, v in key_map.items())
        arguments.append(f"key_map={{{', '.join(pairs)}}}")
    return f"load_weights(block, source, {', '.join(arguments)})"
