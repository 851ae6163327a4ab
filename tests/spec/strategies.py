"""Hypothesis strategies for small valid specs of every type.

`spec_data()` draws the mapping that a user would write, and `specs()` the spec for it.
"""

from hypothesis import strategies as st

from blockforge.activations import ACTIVATIONS
from blockforge.config.parse import parse_spec
from blockforge.spec.moe import SCORES
from blockforge.spec.quantization import MODES
from blockforge.spec.residual import PLACEMENTS

TYPES = ("plain", "gated", "moe", "residual")
DTYPES = ("float32", "bfloat16", "float16")


def _some(draw, **fields):
    return draw(st.fixed_dictionaries({}, optional=fields))


def _dense(draw, type, unit, activations, is_routed=False):
    """Widths are multiples of `unit`, so that quantization's groups divide them."""
    data = {"type": type, "activation": draw(st.sampled_from(activations))}
    if draw(st.booleans()):
        data["inner_dim"] = unit * draw(st.integers(1, 9 if unit == 1 else 2))
    else:
        data["mult"] = draw(st.sampled_from([1, 1.5, 2.0, "8/3"]))
        data["multiple_of"] = unit if unit > 1 else draw(st.sampled_from([1, 4]))
    data |= _some(
        draw,
        bias=st.booleans(),
        out_bias=st.booleans(),
        dropout=st.sampled_from([0, 1e-5, 0.1]),
        out_dtype=st.just("float32"),
        overflows_float16=st.booleans(),
    )
    if not is_routed and draw(st.integers(0, 3)) == 3:
        data["inner_norm"] = _norm(draw)
    if type == "gated":
        data |= _some(draw, clamp=st.sampled_from([0.5, 7]), up_offset=st.sampled_from([-0.5, 1]))
    if "clamp" in data:
        data |= _some(draw, clamp_on=st.just("activation"))
    return data


def _moe(draw, unit, activations):
    groups, size = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    open_groups = draw(st.integers(1, groups))
    dense_types = st.sampled_from(TYPES[:2])
    data = {
        "type": "moe",
        "num_experts": groups * size,
        "top_k": draw(st.integers(1, open_groups * size)),
        "expert": _dense(draw, draw(dense_types), unit, activations, is_routed=True),
        "score": draw(st.sampled_from(SCORES)),
        "renormalize": draw(st.booleans()),
    }
    if draw(st.booleans()):
        data["shared"] = _dense(draw, draw(dense_types), unit, activations)
        data["shared_gate"] = draw(st.booleans())
    if data["renormalize"]:
        data |= _some(draw, renormalize_eps=st.just(1e-6))
    by = st.sampled_from(["max", "top2"] if size > 1 else ["max"])
    return data | _some(
        draw,
        scale=st.sampled_from([0.5, 2.5]),
        selection_bias=st.booleans(),
        router_bias=st.booleans(),
        weight_on=st.sampled_from(["output", "input"]),
        groups=by.map(lambda by: {"count": groups, "top_k": open_groups, "by": by}),
    )


def _norm(draw):
    norm = {
        "type": draw(st.sampled_from(["rms", "layer"])),
        "eps": draw(st.sampled_from([1e-12, 1e-6, 1e-5, 0.01])),
    }
    if draw(st.booleans()):
        norm |= _some(draw, bias=st.booleans(), offset=st.sampled_from([0, 1]))
    else:
        norm["affine"] = False
    return norm


def _residual(draw, unit, activations):
    ffn = _block(draw, draw(st.sampled_from(TYPES[:3])), unit, activations)
    return {"type": "residual", "ffn": ffn, "norm": _norm(draw)} | _some(
        draw, placement=st.sampled_from(list(PLACEMENTS)), scale=st.sampled_from([0.5, 1, -2])
    )


def _block(draw, type, unit, activations):
    if type in ("plain", "gated"):
        return _dense(draw, type, unit, activations)
    return (_moe if type == "moe" else _residual)(draw, unit, activations)


def _settings(draw):
    mode = draw(st.sampled_from(list(MODES)))
    bits = draw(st.sampled_from(MODES[mode].bits))
    return {"mode": mode, "bits": bits, "group_size": min(MODES[mode].group_size)}


@st.composite
def spec_data(draw, types=TYPES, activations=tuple(ACTIVATIONS), dtypes=DTYPES, quantized=None):
    """A valid spec's mapping, with `dim`. Narrow the arguments to keep MLX from compiling much."""
    type = draw(st.sampled_from(types))
    quantized = draw(st.booleans()) if quantized is None else quantized
    unit = 32 if quantized else 1
    data = _block(draw, type, unit, activations)
    data["dim"] = unit * draw(st.integers(1, 2 if quantized else 8))
    if type in ("plain", "gated"):
        data |= _some(draw, dim_out=st.integers(1, 8))
    if dtypes:
        data |= _some(draw, dtype=st.sampled_from(dtypes))
    if quantized:
        paths = st.sampled_from(list(parse_spec(data).projections()))
        overrides = {
            path: draw(st.booleans()) and _settings(draw)
            for path in draw(st.lists(paths, max_size=2, unique=True))
        }
        data["quantization"] = _settings(draw) | {"overrides": overrides}
    return data


def specs(**options):
    return spec_data(**options).map(parse_spec)
