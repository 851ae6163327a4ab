"""Audit mlx-lm's port of every family that transformers has too, on tiny random models.

Each port is audited twice: against transformers' model, and against the checkpoint that it saved.
Run it as `python -m benchmarks.audit_families`.
"""

import argparse
import dataclasses
import json
import pkgutil
import re
import sys
import tempfile
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import transformers
import yaml
from mlx_lm import models
from mlx_lm.utils import MODEL_REMAPPING, load_model

import blockforge as bf
from blockforge.auditing.report import AuditReport

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from families import cases, test_mlx_lm, upstream

CONFIGS = {case.values[0]: case.values[1] for case in reversed(cases.CASES)}
CONFIGS |= test_mlx_lm.CONVERTED
PARTS = ("text_config", "vision_config", "audio_config")
# mlx-lm leaves these out.
TOWERS = re.compile("vision|visual|audio|projector")
WORST_FIRST = ("differs", "missing", "unchecked", "same")
NEEDS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


def shared_families():
    names = {module.name for module in pkgutil.iter_modules(models.__path__)} | set(MODEL_REMAPPING)
    return sorted(names & set(transformers.CONFIG_MAPPING))


def tiny_config(model_type, changes):
    """Small, but with the activation and the flags that the family has by default."""
    fields = dataclasses.fields(transformers.CONFIG_MAPPING[model_type])
    varied = {*upstream.FLAGS, *upstream.ACTIVATIONS}
    defaults = {field.name: field.default for field in fields if field.name in varied}
    parts = {name: tiny_config(*changes[name]) for name in PARTS if name in changes}
    for name in set(PARTS) - set(parts) if parts else ():
        if part := getattr(transformers.CONFIG_MAPPING[model_type](), name, None):
            parts[name] = tiny_config(part.model_type, {})
    return upstream.tiny_config(model_type, **defaults | changes | parts)


def tiny_pair(family, folder):
    """transformers' model, which is saved in the folder, and what mlx-lm loads from there."""
    needs = NEEDS.get(family, {})
    model_type = needs.get("upstream_type", family)
    config = tiny_config(model_type, CONFIGS.get(model_type, {}) | needs.get("upstream", {}))
    model = upstream.tiny_model(config)
    # The released GPT-2 has no head, and mlx-lm reads no other.
    (model.base_model if family == "gpt2" else model).save_pretrained(
        folder, **needs.get("saving", {})
    )
    stated = json.loads((folder / "config.json").read_text())
    text = test_mlx_lm.OLD_FIELDS | stated.get("text_config", stated) | needs.get("port", {})
    fields = stated | text | {"model_type": family}
    if "text_config" in stated or family == "gemma3n":
        fields["text_config"] = text
    (copy := folder / "for-mlx-lm").mkdir()
    (copy / "config.json").write_text(json.dumps(fields))
    tensors = mx.load(folder / "model.safetensors").items()
    mx.save_safetensors(copy / "model.safetensors", dict(for_mlx_lm(needs, *t) for t in tensors))
    # Not strictly, as attention may not fit at these sizes. An FFN that isn't loaded is `missing`.
    return model, load_model(copy, strict=False)[0]


def for_mlx_lm(needs, name, tensor):
    if "transposed" in needs and re.search(needs["transposed"], name):
        tensor = tensor.swapaxes(-1, -2)
    for pattern, replacement in needs.get("renamed", {}).items():
        name = re.sub(pattern, replacement, name)
    return name, tensor


def audits(family):
    """For each form of upstream, the report on the language model or else the error."""
    with tempfile.TemporaryDirectory() as name:
        model, port = tiny_pair(family, folder := Path(name))
        for form, source in {"model": model, "checkpoint": folder}.items():
            try:
                rows = bf.audit(port, source).rows
            except bf.BlockforgeError as error:
                yield form, str(error).replace(name, "")
            else:
                yield form, AuditReport([row for row in rows if not TOWERS.search(row.upstream)])


def verdict_of(report):
    if isinstance(report, str):
        return "refused"
    statuses = {row.status for row in report.rows}
    return next((one for one in WORST_FIRST if one in statuses), "no FFN")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.audit_families", description=__doc__)
    parser.add_argument("families", nargs="*", default=shared_families())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts = defaultdict(list)
    for family in parser.parse_args().families:
        try:
            for form, report in audits(family):
                verdicts[form, verdict := verdict_of(report)].append(family)
                details = "" if verdict == "same" else f"\n{report}"
                print(f"{family}, against the {form}: {verdict}{details}", flush=True)
        except SystemExit:  # how mlx-lm says that it lacks a package
            verdicts["model", "not loaded by mlx-lm"].append(family)
    for (form, verdict), families in sorted(verdicts.items()):
        print(f"\nagainst the {form}, {verdict} ({len(families)}): {' '.join(families)}")
    print(*(f"{name} {version(name)}" for name in ("mlx-lm", "transformers")), sep=", ")


if __name__ == "__main__":
    main()
