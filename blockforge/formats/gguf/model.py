"""The tensors and the config of a model in GGUF."""

from collections.abc import Collection, Mapping
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

from blockforge.errors import BlockforgeError, listed, shown
from blockforge.formats.gguf.config import (
    find_gguf_config,
    has_llama_cpp_names,
    require_plain_model,
)
from blockforge.formats.gguf.files import model_parts
from blockforge.formats.gguf.header import MAX_AXES, GGUFHeader, parse_gguf_header
from blockforge.formats.gguf.tensor import GGUFTensor
from blockforge.layouts.names import parent_of
from blockforge.sources.folders import Folder
from blockforge.sources.headers import Entry
from blockforge.sources.model_config import ModelConfig
from blockforge.sources.tensors import Encoding, Tensors

if TYPE_CHECKING:
    from blockforge.backend import mx


class GGUFModel(Tensors):
    """Only reading an array downloads a file or imports MLX. The array is decoded at once."""

    folder: Folder

    def __init__(self, folder: Folder) -> None:
        self.folder, self._files = folder, model_parts(folder)
        self.label = folder.label_of(self._files[0])

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    @cached_property
    def config(self) -> ModelConfig:
        return find_gguf_config(self.folder, self.label, self._metadata, self.names)

    def entry(self, name: str) -> Entry:
        return self._tensors[name].entry

    def tensor(self, name: str, dtype: str | None = None) -> "mx.array":
        return self._tensors[name].values(dtype)

    def encoding_of(self, name: str) -> Encoding | None:
        return self._tensors[name].encoding

    def label_of(self, name: str) -> str:
        return self.folder.label_of(self._tensors[name].file)

    @property
    def _metadata(self) -> dict[str, Any]:
        """The later parts of a split model have none but their own number."""
        return self._headers[0].metadata

    @cached_property
    def _headers(self) -> list[GGUFHeader]:
        headers = []
        for number, file in enumerate(self._files):
            label = self.folder.label_of(file)
            headers.append(parse_gguf_header(label, *self.folder.peek(file)))
            _check_part(label, headers[-1].metadata, number, len(self._files))
        require_plain_model(self.label, headers[0].metadata)
        count = sum(len(header.tensors) for header in headers)
        if (stated := headers[0].metadata.get("split.tensors.count", count)) != count:
            raise BlockforgeError(
                f"{self.label} states {shown(stated)} tensors, but its parts have {count}; "
                "fetch them again"
            )
        return headers

    @cached_property
    def _tensors(self) -> dict[str, GGUFTensor]:
        stored: dict[str, GGUFTensor] = {}
        for file, header in zip(self._files, self._headers, strict=True):
            for found, info in header.tensors.items():
                # Falcon-H1's norm has no suffix.
                name = f"{found}.weight" if found.endswith(".ffn_norm") else found
                if name in stored:
                    raise BlockforgeError(
                        f"{self.label}: {listed([name])} is in both {stored[name].file} and {file}"
                    )
                shape = self._shape_of(name, info.shape)
                stored[name] = GGUFTensor(name, self.folder, file, info, shape)
        return _with_factors(stored) if has_llama_cpp_names(stored) else stored

    def _shape_of(self, name: str, stored: tuple[int, ...]) -> tuple[int, ...]:
        # To ggml a vector and a matrix of one row are the same, and converters write either.
        if name.endswith(".ffn_gate_inp_shexp.weight") and len(stored) == 1:
            return (1, *stored)
        if name.endswith(".exp_probs_b.bias") and stored[:-1] == (1,):
            return stored[1:]
        # ComfyUI reshapes a tensor whose rows are too short for a block.
        key = f"comfy.gguf.orig_shape.{name}"
        if key not in self._metadata:
            return stored
        shape = self._metadata[key]
        is_shape = isinstance(shape, list) and len(shape) <= MAX_AXES
        is_shape = is_shape and all(type(n) is int and n > 0 for n in shape)
        if not is_shape or prod(shape) != prod(stored):
            raise BlockforgeError(
                f"{self.label}: {listed([key])} is {shown(shape)}, which does not fit the stored "
                f"shape {stored}"
            )
        return tuple(shape)


def _check_part(label: str, metadata: Mapping[str, Any], number: int, count: int) -> None:
    # A file that llama-gguf-split has merged states a count of 0.
    stated = metadata.get("split.no", number), metadata.get("split.count", count) or 1
    if stated != (number, count):
        raise BlockforgeError(
            f"{label} is a part of a split model (split.no is {shown(stated[0])}, from 0, and "
            f"split.count is {shown(stated[1])}), but its name says otherwise; the parts' names "
            "must end as in -00001-of-00003.gguf"
        )


def _with_factors(stored: dict[str, GGUFTensor]) -> dict[str, GGUFTensor]:
    """llama.cpp multiplies a layer's result by its `scale`: one number, or one for each expert.

    A `scale` of another shape stays a tensor of its own, and a block then has no place for it.
    """
    result = dict(stored)
    for name, weight in stored.items():
        if name.endswith(".weight"):
            result.pop(f"{parent_of(name)}.input_scale", None)  # for backends that round the input
            factor = stored.get(f"{parent_of(name)}.scale")
            if factor and prod(factor.shape) == prod(weight.shape[:-2]) and len(weight.shape) > 1:
                result[name] = weight._replace(factor=result.pop(factor.name))
    return result
