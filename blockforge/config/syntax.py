"""From YAML or JSON text to documents.

YAML is read as libyaml's events. PyYAML's own loader would keep the last of two equal keys, read
0100 as 64 and 1e-5 as text, forget positions, and stop at a host's tags.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from blockforge.config.builder import TOO_DEEP, TreeBuilder, refuse_too_many
from blockforge.config.tree import ListNode, MapNode, Unreadable, Unresolved
from blockforge.errors import shown
from blockforge.spec.scalars import number_in

_WORDS = {
    spelling: value
    for value, words in {None: "~ null", True: "true yes on", False: "false no off"}.items()
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None, ".inf": float("inf"), "-.inf": -float("inf"), ".nan": float("nan")}
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]{1,30}")
_CORE_TAGS = "tag:yaml.org,2002:"
_FALSE_SPACES = "\xa0\u2002\u2003\u2007\u2009\u200b\u202f\u3000\ufeff"
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.?)*+"?|[\[\]{}]|[^\s,:"\[\]{}]+', re.DOTALL)


def yaml_documents(text: str) -> ListNode:
    if control := yaml.reader.Reader.NON_PRINTABLE.search(text):
        message = f"YAML allows no character {shown(control[0])}; is this a text file?"
        raise Unreadable("syntax", message, control.start())
    tree = TreeBuilder(merges=True)
    plain: dict[str, Any] = dict(_WORDS)
    try:
        refuse_too_many(text, _events(text))
        for event in _events(text):
            _take(tree, event, plain)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except UnicodeDecodeError:  # libyaml passes on whatever bytes a tag's %-escapes spell
        raise Unreadable("syntax", "a tag holds %-escapes that are not UTF-8") from None
    return tree.documents


def _events(text: str) -> Iterator[Any]:
    return iter(yaml.CSafeLoader(text).get_event, None)


def _take(tree: TreeBuilder, event: Any, plain: dict[str, Any]) -> None:
    kind, start = type(event), event.start_mark.index
    if kind is yaml.ScalarEvent:
        value = text = event.value
        if event.tag is not None:
            value = _tagged(event.tag, text)
        elif not event.style:
            if text not in plain:
                if text[0] in _FALSE_SPACES and tree.wants_key:
                    # YAML sees no indent here, so the spec would silently lose this key.
                    message = f"this key is indented with {shown(text[0])}; use plain spaces"
                    raise Unreadable("syntax", message, start)
                plain[text] = _plain(text)
            value = plain[text]
        tree.add(value, text, start, event.end_mark.index)
    elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
        value = MapNode() if kind is yaml.MappingStartEvent else ListNode()
        tree.open(value, start)
    else:
        if kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            tree.close()
        elif kind is yaml.AliasEvent:
            tree.alias(event.anchor, start, event.end_mark.index)
        else:
            tree.anchors.clear()  # each document has its own
        return
    if event.anchor is not None:
        tree.anchors[event.anchor] = value


def _plain(text: str) -> Any:
    """An unquoted value. An ambiguous one, such as 0100, stays text and is refused later."""
    if text in _WORDS:
        return _WORDS[text]
    if (number := number_in(text)) is not None:
        return number
    return int(text, 16) if _HEXADECIMAL.fullmatch(text) else text


def _tagged(tag: str, text: str) -> Any:
    name = tag.removeprefix(_CORE_TAGS)
    if name in ("str", "!"):
        return text
    if name in ("int", "float", "bool", "null"):
        return _plain(text)
    written = shown(tag.replace(_CORE_TAGS, "!!"))
    return Unresolved(f"only the host's own loader can read the tag {written}; write the value out")


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> Unreadable:
    offset = error.problem_mark.index if error.problem_mark else 0
    message = str(error.problem)
    if "nesting depth" in message:  # libyaml looks ahead, and so may meet its own limit first
        return Unreadable("limit", TOO_DEEP, offset)
    if error.context and error.context_mark and error.context_mark.index != offset:
        message += f" {error.context} that starts on line {error.context_mark.line + 1}"
    line = text[text.rfind("\n", 0, offset) + 1 : offset + 1]
    if line.endswith("\t"):
        message += "; indent with spaces, not tabs"
    elif line.endswith("`"):
        message += "; remove the Markdown fence, or quote text that starts with `"
    elif gap := re.search(f":([{_FALSE_SPACES}])", text[max(offset - 200, 0) : offset + 1]):
        message += f"; a colon just before has {shown(gap[1])} after it, and needs a plain space"
    elif "mapping values are not allowed" in message and line.count(":") > 1:
        message += "; put a spec that is written on one line in {...}"
    elif line.endswith("${"):
        message += "; within {...} or [...], put ${...} in quotes"
    return Unreadable("syntax", message, offset)


def json_documents(text: str) -> ListNode:
    """Build the tree within the limits first, then let the json module check the syntax."""
    refuse_too_many(text, _JSON_TOKEN.finditer(text))
    tree = TreeBuilder(merges=False)
    for match in _JSON_TOKEN.finditer(text):
        token, (start, end) = match[0], match.span()
        if token in ("{", "["):
            tree.open(MapNode() if token == "{" else ListNode(), start)
        elif token in ("}", "]"):
            tree.close()
        elif token[0] != '"':
            tree.add(_plain(token), token, start, end)
        else:
            try:
                string = json.loads(token) if "\\" in token else token[1:-1]
            except json.JSONDecodeError:
                break
            tree.add(string, string, start, end)
    try:
        json.loads(text, parse_int=len, object_pairs_hook=len)
    except json.JSONDecodeError as error:
        message = f"not JSON: {error.msg.removesuffix(' at')}"
        if text.startswith(("/", "#"), error.pos):
            message += "; JSON has no comments"
        elif text[: error.pos].rstrip().endswith(",") and text.startswith(("}", "]"), error.pos):
            message += "; remove the comma before this"
        raise Unreadable("syntax", message, error.pos) from None
    return tree.documents
