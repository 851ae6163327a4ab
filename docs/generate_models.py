"""Rewrite the tables at the end of models.md from the presets and the table of families."""

from itertools import groupby
from pathlib import Path

from blockforge import preset
from blockforge.families.catalog import all_families
from blockforge.families.expressions import listed
from blockforge.families.layouts import all_layouts
from blockforge.families.sites import Site
from blockforge.presets import all_presets

PAGE = Path(__file__).with_name("models.md")
MARK = "<!-- generate_models.py writes everything below this line. -->\n"
KINDS = {
    "llama": "LLaMA and its relatives",
    "gpt": "GPT-style decoders",
    "bert": "Encoders",
    "seq2seq": "Encoder-decoders",
    "diffusion": "Diffusion transformers",
    "moe": "Mixtures of experts",
}
SAMPLES = {
    "plain": preset("t5-small"),
    "gated": preset("llama-2-7b"),
    "moe": preset("llama-4-scout").replace(shared=None),
    "moe of plain experts": preset("llama-4-scout").replace(
        shared=None, expert={"type": "plain", "activation": "relu", "bias": False}
    ),
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def residual_block(family):
    if family.get("no_residual"):
        return f"refused: {family['no_residual']}"
    block = family["residual"]
    norm = block["norm"]
    notes = [block.get("placement", "pre"), f"{norm['type']} norm"]
    notes += ["offset 1"] * bool(norm.get("offset")) + ["scaled"] * ("scale" in block)
    notes += ["no weight"] * (norm.get("affine") is False)
    changes = [change for change in family.get("when", {}).values() if change]
    varies = any("residual" in change or "no_residual" in change for change in changes)
    return ", ".join(notes) + "; varies with the config" * varies


def family_rows(kind):
    rows = {}
    for name, family in sorted(all_families().items()):
        if family["kind"] == kind:
            ffn = family["ffn"]["type"]
            layout = listed((family | family.get("sparse", {}))["layout"])[0]
            traits = (
                "plain or gated" if ffn[0] == "=" else ffn,
                f"`{layout}`",
                residual_block(family),
            )
            rows.setdefault(traits, []).append(name)
    return [(code(names), *traits) for traits, names in rows.items()]


def layout_row(layout):
    cells = []
    for kind, spec in SAMPLES.items():
        if layout.holds(spec) and not (kind == "moe of plain experts" and cells):
            slots = Site("", layout).slots(spec).values()
            names = dict.fromkeys(slot.names[0].removesuffix(".weight") for slot in slots)
            notes = ["fused"] * any(slot.half is not None for slot in slots)
            notes += ["up first"] * ([slot.half for slot in slots][-3:-1] == [1, 0])
            notes += ["interleaved"] * any(slot.interleaved for slot in slots)
            notes += ["transposed"] * any(slot.transposed for slot in slots)
            cells.append(f"{kind}: {code(names)}" + f" ({', '.join(notes)})" * bool(notes))
    return f"`{layout.name}`", "; ".join(cells)


def preset_row(entry):
    spec = preset(entry.name)
    ffn = spec.expert if spec.type == "moe" else spec
    kind = f"moe, {spec.top_k} of {spec.num_experts}" if spec.type == "moe" else spec.type
    sizes = spec.dim, ffn.inner_dim, "yes" if ffn.bias else "no", entry.layers
    return f"[`{entry.name}`]({entry.source})", kind, ffn.activation, *sizes


def sections():
    families = all_families()
    kinds = [family["kind"] for family in families.values()]
    mixtures, wrappers = kinds.count("moe"), kinds.count("multimodal")
    yield (
        f"## Families\n\n{len(kinds) - mixtures - wrappers} dense families, {mixtures} mixtures of "
        f"experts and {wrappers} multimodal models, by `model_type` or `_class_name`.\n"
    )
    for kind, title in KINDS.items():
        header = ["family", "expert" if kind == "moe" else "FFN", "layout", "residual block"]
        yield f"### {title}\n\n{table(header, family_rows(kind))}"
    wrapping = code(name for name, family in families.items() if "wraps" in family)
    yield f"### Multimodal models\n\nThe FFNs are those of the language model: {wrapping}.\n"
    layouts = table(["layout", "tensors below the prefix"], map(layout_row, all_layouts().values()))
    yield f"## Layouts\n\nA mixture's shared FFN and selection bias are not shown.\n\n{layouts}"
    yield "## Presets\n\nEach name links to the source of its figures.\n"
    header = ["preset", "type", "activation", "dim", "inner_dim", "bias", "layers"]
    for family, entries in groupby(all_presets().values(), key=lambda entry: entry.family):
        title = family.upper().replace("LLAMA", "LLaMA")
        yield f"### {title}\n\n{table(header, map(preset_row, entries))}"


def page():
    return "\n".join([PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK, *sections()])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
