"""Resolving OmegaConf's `${path}` in a spec, where the path is in the same document."""

import re
from typing import Any

from blockforge.config.builder import MAX_DEPTH
from blockforge.config.tree import MapNode, Unresolved
from blockforge.errors import KeyPath, shown

_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_ADVICE = "write the value out, or load the config with OmegaConf and pass the mapping"


class References:
    """Values of one document, with references replaced by what they name."""

    def __init__(self, document: Any) -> None:
        self._document = document
        self._known: dict[KeyPath, Any] = {}

    def resolved(self, value: Any, path: KeyPath, depth: int = 0) -> Any:
        is_deferred = isinstance(value, str) and ("${" in value or value == "???")
        if not (is_deferred or isinstance(value, MapNode)):
            return value
        if depth > MAX_DEPTH:
            return Unresolved(f"references nest past the limit of {MAX_DEPTH} levels")
        if path not in self._known:
            self._known[path] = Unresolved("this value contains itself")
            resolve = self._follow if is_deferred else self._copy
            self._known[path] = resolve(value, path, depth + 1)
        return self._known[path]

    def _copy(self, node: MapNode, path: KeyPath, depth: int) -> MapNode:
        copy = MapNode()
        copy.spans, copy.duplicates = node.spans, node.duplicates
        for key, value in node.items():
            copy[key] = self.resolved(value, (*path, key), depth)
        return copy

    def _follow(self, text: str, path: KeyPath, depth: int) -> Any:
        unknown = Unresolved(f"this file alone does not settle {shown(text)}; {_ADVICE}")
        match = _REFERENCE.fullmatch(text)
        if not match or len(match[1]) > len(path):
            return unknown
        start = path[: -len(match[1])] if match[1] else ()
        node, target = self._document, []
        for step in (*start, *re.findall(r"[\w-]+", match[2])):
            if isinstance(node, list) and str(step).isdecimal() and len(str(step)) < 9:
                step = int(step)
                if step >= len(node):
                    return unknown
            elif not (isinstance(node, MapNode) and step in node):
                return unknown
            elif any(one.key == step for one in node.duplicates):
                return Unresolved(
                    f"{shown(text)} names the key {shown(step)}, which is there twice"
                )
            node = node[step]
            target.append(step)
        return self.resolved(node, tuple(target), depth)
