"""Rewrite the tables at the end of models.md from the presets and the table of families."""

from itertools import groupby
from pathlib import Path

from blockforge import preset
from blockforge.families.catalog import all_families
from blockforge.families.expressions import as_list
from blockforge.layouts.catalog import all_layouts
from blockforge.layouts.location import Location
from blockforge.presets import all_presets

PAGE = Path(__file__).with_name("models.md")
MARK = "<!-- generate_models.py writes everything below this line. -->\n"
KINDS = {
    "llama": "LLaMA and its relatives",
    "gpt": "GPT-style decoders",
    "bert": "Encoders",
    "seq2seq": "Encoder-decoders",
    "vision": "Vision",
    "audio": "Audio",
    "diffusion": "Diffusion transformers",
    "moe": "Mixtures of experts",
}
MIXTURES = """\
A mixture's layout is that of the released model. An ending names another form: `-stacked` is how
transformers holds the experts in memory, and `-mlx` how mlx-lm converts them. Loading finds the
form by itself. [Their table](../blockforge/layouts/table/) has each one's tensors.
"""
SAMPLES = {"plain": preset("t5-small"), "gated": preset("llama-2-7b")}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def ffn_type(family):
    usual = family["ffn"]["type"]
    changes = [change.get("ffn", {}) for change in family.get("when", {}).values() if change]
    varies = usual[0] == "=" or any(change.get("type", usual) != usual for change in changes)
    return "plain or gated" if varies else usual


def residual_block(family):
    if family.get("no_residual"):
        return f"refused: {family['no_residual']}"
    block = family["residual"]
    norm = block["norm"]
    notes = [block.get("placement", "pre"), f"{norm['type']} norm"]
    notes += ["offset 1"] * bool(norm.get("offset")) + ["scaled"] * ("scale" in block)
    notes += ["layer scale"] * ("layer_scale" in block)
    notes += ["no weight"] * (norm.get("affine") is False)
    notes += [f"takes {code(names)}" for names in [block.get("modulation")] if names]
    changes = [change for change in family.get("when", {}).values() if change]
    varies = any("residual" in change or "no_residual" in change for change in changes)
    return ", ".join(notes) + "; varies with the config" * varies


def family_rows(kind):
    rows = {}
    for name, family in sorted(all_families().items()):
        if family["kind"] == kind and "towers" not in family:
            layout = as_list((family | family.get("sparse", {}))["layout"])[0]
            traits = (ffn_type(family), f"`{layout}`", residual_block(family))
            rows.setdefault(traits, []).append(name)
    return [(code(names), *traits) for traits, names in rows.items()]


def tower_rows():
    for name, model in sorted(all_families().items()):
        towers = model.get("towers", {})
        stacks = [f"text (default): `{model['wraps']}`"] if "wraps" in model else []
        for stack, tower in towers.items():
            stacks.append(
                f"{stack}: " + (f"`{tower['family']}`" if "family" in tower else "refused")
            )
        if stacks:
            yield f"`{name}`", "; ".join(stacks)


def dense_cell(layout, spec):
    if not layout.holds(spec):
        return ""
    stored = list(Location("", layout).stored_tensors(spec).values())
    names = dict.fromkeys(one.names[0].removesuffix(".weight") for one in stored)
    notes = ["up first" if stored[0].half else "gate first"] * (stored[0].half is not None)
    notes += ["interleaved"] * stored[0].interleaved + ["transposed"] * stored[0].transposed
    return code(names) + f" ({', '.join(notes)})" * bool(notes)


def dense_rows():
    for name, layout in all_layouts().items():
        if layout.dense:
            yield f"`{name}`", *(dense_cell(layout, spec) for spec in SAMPLES.values())


def mixture_rows():
    """Mixtures that come in the same forms share a row."""
    forms, rows = {}, {}
    for name, layout in all_layouts().items():
        if base := layout.moe.get("form_of"):
            forms.setdefault(base, []).extend([name.removeprefix(base)] * (name != base))
    for base, endings in forms.items():
        rows.setdefault(tuple(endings), []).append(base)
    return [(code(names), code(endings)) for endings, names in rows.items()]


def sections():
    families = {name: one for name, one in all_families().items() if one["kind"] != "gguf"}
    kinds = [family["kind"] for family in families.values()]
    mixtures, wrappers = kinds.count("moe"), sum("defaults" not in one for one in families.values())
    yield (
        f"## Families\n\n{len(kinds) - mixtures - wrappers} dense families, {mixtures} mixtures of "
        f"experts and {wrappers} multimodal models, by `model_type` or `_class_name`.\n"
    )
    for kind, title in KINDS.items():
        header = ["family", "expert" if kind == "moe" else "FFN", "layout", "residual block"]
        yield f"### {title}\n\n{table(header, family_rows(kind))}"
    yield "### Multimodal models\n\nA stack's own config may name another family.\n"
    yield table(["model", "stacks"], tower_rows())
    in_gguf = sorted(name[5:] for name in all_families() if name.startswith("gguf/"))
    yield f"### GGUF\n\n{len(in_gguf)} architectures, by `general.architecture`: {code(in_gguf)}.\n"
    yield f"## Layouts\n\n{table(['layout', *SAMPLES], dense_rows())}"
    yield MIXTURES
    yield table(["mixture's layout", "other forms"], mixture_rows())
    yield "## Presets\n\n`blockforge presets` lists their sizes, and `show` gives sources.\n"
    by_family = groupby(all_presets().values(), key=lambda entry: entry.family)
    rows = [
        (family.upper().replace("LLAMA", "LLaMA"), code(entry.name for entry in entries))
        for family, entries in by_family
    ]
    yield table(["family", "presets"], rows)


def page():
    return "\n".join([PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK, *sections()])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
