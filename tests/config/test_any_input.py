"""Whatever is in a file, or in a mapping, the end is a spec or diagnostics."""

import json
import re

from cli.support import cli
from config.support import GATED, MOE, RESIDUAL, ROOT, SHIPPED, write
from hypothesis import example, given, settings
from hypothesis import strategies as st

from blockforge.config.parse import check_spec
from blockforge.spec import SPEC_TYPES, GroupsSpec, NormSpec, QuantizationSpec

QUICK = settings(max_examples=200, derandomize=True, deadline=None, database=None)
MODELS = (*SPEC_TYPES.values(), NormSpec, GroupsSpec, QuantizationSpec)
FIELDS = sorted({"preset", *(name for model in MODELS for name in model.field_names())})
NAMES = [*SPEC_TYPES, "silu", "rms", "t5-small", "llama-4-scout", "8/3", "down_proj", "${dim}"]
PIECES = [*FIELDS, *NAMES, *"{}[],\"'\t#-?|", ": ", "\n", "\n  ", "&a ", "*a", "<<: ", "!t ", "---"]
RULES = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/validation.md").read_text(), re.MULTILINE)

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(NAMES)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner),
    max_leaves=6,
)
changed_specs = st.builds(
    dict.__or__,
    st.sampled_from([GATED, MOE, RESIDUAL, {"preset": "llama-4-scout"}]),
    st.dictionaries(st.sampled_from(FIELDS), values, max_size=3),
)


@st.composite
def damaged_configs(draw):
    data = draw(st.sampled_from(SHIPPED)).read_bytes()
    start = draw(st.integers(0, len(data)))
    patch = draw(st.binary(max_size=4) | st.sampled_from(PIECES).map(str.encode))
    return data[:start] + patch + data[start + draw(st.integers(0, 8)) :]


contents = st.one_of(
    st.binary(max_size=40),
    st.lists(st.sampled_from(PIECES), max_size=20).map("".join).map(str.encode),
    damaged_configs(),
    changed_specs.map(json.dumps).map(str.encode),
)


@QUICK
@given(contents, st.sampled_from(["any.yaml", "any.json"]))
@example(b"\xff\xfe\x00\xd8", "any.yaml")
def test_any_bytes_end_in_documented_diagnostics(tmp_path_factory, content, name):
    path = write(tmp_path_factory.getbasetemp(), content, name)
    status, out, _ = cli("validate", path, "--format", "json")
    found = json.loads(out)
    assert status == any(one["severity"] == "error" for one in found)
    assert all(one["rule"] in RULES and min(one["line"], one["column"]) >= 1 for one in found)


@QUICK
@given(changed_specs)
def test_any_mapping_is_a_spec_or_has_an_error(data):
    spec, problems = check_spec(data)
    assert (spec is None) == any(problem.severity == "error" for problem in problems)
    assert spec is None or check_spec(spec.to_dict()) == (spec, [])
