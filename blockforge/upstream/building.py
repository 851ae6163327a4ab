"""The PyTorch model that a config describes, on the meta device, where it takes no memory."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from blockforge.errors import BlockforgeError, printable, shown
from blockforge.families.model_classes import stem_of
from blockforge.families.unread_fields import MAX_LAYERS
from blockforge.sources.folders import Folder

_TRUST = "trust_remote_code=True or --trust-remote-code"
# These say how to run a model, not what it computes. Some can name code on the Hub to run.
_HOW_TO_RUN = ("attn_implementation", "experts_implementation", "fusion_config")
_QUANTIZATION = ("quantization", "quantization_config")


def build_on_meta(config: Mapping[str, Any], folder: Folder, trust_remote_code: bool) -> Any:
    """The model in eval mode. The folder's own code is run only if it is trusted."""
    config = _for_building(config, trust_remote_code)
    torch = _library("torch")
    with upstreams_errors("build this model"), torch.random.fork_rng(devices=[]):
        if own_classes := _own_classes(config):
            model_class, config_class = _from_folder(own_classes, config, folder)
        elif "_class_name" in config:
            model_class, config_class = _from_diffusers(config["_class_name"]), None
        else:
            model_class, config_class = _from_transformers(config)
        with torch.device("meta"):
            if config_class is None:
                return model_class.from_config(config).eval()
            # transformers writes infinity as {"__float__": "Infinity"}.
            parsed = config_class.from_dict(config_class._decode_special_floats(config))
            # Eager experts are written in plain PyTorch, and eager attention runs anywhere.
            eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
            return model_class._from_config(parsed, dtype=torch.float32, **eager).eval()


@contextmanager
def upstreams_errors(task: str) -> Iterator[None]:
    """Around someone else's code, which is given someone else's config and may raise anything."""
    try:
        yield
    except BlockforgeError:
        raise
    except Exception as error:
        cause = printable(" ".join(str(error).split())[:300].rstrip("."))
        raise BlockforgeError(
            f"upstream's code cannot {task}: {type(error).__name__}: {cause}"
        ) from None


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise BlockforgeError(
            f"reading its code needs {name}, which cannot be imported ({error}); install the "
            "extra: pip install 'blockforge[torch]'"
        ) from None


def _for_building(config: Mapping[str, Any], is_trusted: bool) -> dict[str, Any]:
    """A copy for upstream to change. Nested configs are checked too, since they are built too."""
    if not is_trusted and (own := _own_classes(config) or config.get("trust_remote_code")):
        field = "auto_map" if isinstance(own, dict) else "trust_remote_code"
        raise BlockforgeError(
            f"the config's `{field}` asks for the repository's own code, which may differ from "
            f"any library's. It runs only if you say so, with {_TRUST}"
        )
    for key, value in config.items():
        if key.endswith(("layers", "_layer")) and isinstance(value, int) and value > MAX_LAYERS:
            raise BlockforgeError(f"{shown(key)} is above the limit of {MAX_LAYERS} layers")
    return {
        key: _for_building(value, is_trusted) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in config.items()
        if not key.endswith(_HOW_TO_RUN) and key not in _QUANTIZATION
    }


def _own_classes(config: Mapping[str, Any]) -> dict[str, str]:
    """What `auto_map` names for the model and its config, each as `file.Class`."""
    named = config.get("auto_map") or {}
    if not isinstance(named, Mapping):
        raise BlockforgeError(f"the config's `auto_map` is not a mapping: {shown(named)}")
    loaders = ("AutoModel", "AutoConfig", "AutoBackbone")
    return {key: str(path) for key, path in named.items() if path and key.startswith(loaders)}


def _architectures(config: Mapping[str, Any]) -> list[str]:
    names = config.get("architectures") or []
    return [str(name) for name in (names if isinstance(names, list) else [names])]


def _from_diffusers(name: object) -> Any:
    diffusers = _library("diffusers")
    found = getattr(diffusers, str(name), None)
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        raise _absent(diffusers, name)
    return found


def _from_transformers(config: Mapping[str, Any]) -> tuple[Any, Any]:
    """The class that the config names, or else the base model of its type; and its config class."""
    transformers, model_type = _library("transformers"), str(config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise _absent(transformers, model_type)
    config_class, named = transformers.CONFIG_MAPPING[model_type], []
    base = transformers.MODEL_MAPPING.get(config_class, ())
    bases = list(base) if isinstance(base, tuple) else [base]
    # Some types have a config class of their own, and use another type's model classes.
    configs = [config_class, *(one.config_class for one in bases)]
    for name in _architectures(config):
        found = getattr(transformers, name, None)
        if getattr(found, "config_class", None) in configs:
            named.append(found)
        elif stem_of(name) != stem_of(config_class.__name__):  # a head of the user's own is fine
            raise BlockforgeError(
                f"the config's `architectures` names {shown(name)}, which is another model than "
                f"transformers' {model_type}, and its FFN may differ. If it doesn't, remove that "
                "from the config"
            )
    if not (choices := named or bases):
        raise BlockforgeError(f"the config's `architectures` must name a class for {model_type}")
    return choices[0], config_class


def _absent(library: Any, name: object) -> BlockforgeError:
    return BlockforgeError(f"{library.__name__} {library.__version__} has no model {shown(name)}")


def _from_folder(
    classes: Mapping[str, str], config: Mapping[str, Any], folder: Folder
) -> tuple[Any, Any]:
    """The classes in the files beside the config. Those come from the same commit as it does."""
    loader = _library("transformers.dynamic_module_utils").get_class_from_dynamic_module
    files = {name: folder.fetch(name) for name in sorted(folder.names) if name.endswith(".py")}

    def load(reference: str) -> Any:
        if (file := f"{reference.rpartition('.')[0]}.py") not in files:
            raise BlockforgeError(
                f"the config's `auto_map` names {shown(reference)}, which is not in a file beside "
                "it; code from another repository is not run, so copy it into the model's folder"
            )
        return loader(reference, str(files[file].parent))

    models = [path for key, path in classes.items() if key != "AutoConfig"]
    named = [path for path in models if path.rpartition(".")[2] in _architectures(config)]
    if not models:
        raise BlockforgeError("the config's `auto_map` names no model class")
    model_class = load(named[0] if named else classes.get("AutoModel", models[0]))
    if "AutoConfig" in classes:
        return model_class, load(classes["AutoConfig"])
    return model_class, getattr(model_class, "config_class", None)
