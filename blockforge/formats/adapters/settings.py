"""What an adapter's config says about its update, and the options that rule a merge out."""

import re
from math import sqrt
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from blockforge.errors import BlockforgeError, dotted, listed, shown
from blockforge.sources.adapter_files import is_mlx_lms
from blockforge.sources.model_config import ModelConfig

# PEFT's options that only steer training, or choose layers, which the tensors' names show.
_WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "modules_to_tie"),
    *("target_modules_to_tie", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# The other initializations take their first update out of the base weights.
_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_MERGE_IT = "merge it with PEFT's merge_and_unload() where that is possible, and load the result"

_Rank = Annotated[int, Field(gt=0, lt=2**31)]
_Number = Annotated[float, Field(allow_inf_nan=False)]
_Fields = TypeVar("_Fields", bound="_Config")


class _Config(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)


class PeftConfig(_Config):
    """The defaults are PEFT's."""

    peft_type: str
    peft_version: str | None = None
    task_type: str | None = None
    r: _Rank = 8
    lora_alpha: _Number = 8
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Number] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str = True
    target_parameters: list[str] | None = None


class _MlxLora(_Config):
    rank: _Rank
    scale: _Number


class MlxConfig(_Config):
    """Its other fields are the arguments of the training run."""

    fine_tune_type: Literal["lora", "dora", "full"] = "lora"


class _MlxLoraConfig(MlxConfig):
    lora_parameters: _MlxLora


class Scaling(NamedTuple):
    rank: int
    scale: float


class AdapterSettings(NamedTuple):
    label: str
    config: PeftConfig | MlxConfig

    @property
    def peft(self) -> PeftConfig | None:
        return self.config if isinstance(self.config, PeftConfig) else None

    @property
    def is_full(self) -> bool:
        """Whether it is mlx-lm's fine-tune of whole tensors."""
        return isinstance(self.config, MlxConfig) and self.config.fine_tune_type == "full"

    @property
    def is_dora(self) -> bool:
        config = self.config
        return (
            config.use_dora if isinstance(config, PeftConfig) else config.fine_tune_type == "dora"
        )

    def scaling(self, path: str) -> Scaling:
        """For a module or a parameter, by its path in the model that was trained."""
        if isinstance(self.config, _MlxLoraConfig):
            return Scaling(self.config.lora_parameters.rank, self.config.lora_parameters.scale)
        if not (config := self.peft):
            raise BlockforgeError(f"{self.label} is a full fine-tune's, and has no LoRA's scale")
        rank = self._by_pattern(config.rank_pattern, path, config.r)
        alpha = self._by_pattern(config.alpha_pattern, path, config.lora_alpha)
        return Scaling(rank, alpha / (sqrt(rank) if config.use_rslora else rank))

    def _by_pattern(self, values: dict[str, Any] | None, path: str, default: Any) -> Any:
        for pattern, value in (values or {}).items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", path):
                    return value
            except re.error as error:
                raise BlockforgeError(
                    f"{self.label}: {shown(pattern)} is not a regular expression: {error.msg}"
                ) from None
        return (values or {}).get(path, default)


def read_settings(config: ModelConfig) -> AdapterSettings:
    """Raises for any option with which the model is more than its base plus a fixed update."""
    label, data = config
    if is_mlx_lms(data):
        is_full = _checked(MlxConfig, config).fine_tune_type == "full"
        return AdapterSettings(label, _checked(MlxConfig if is_full else _MlxLoraConfig, config))
    if "peft_type" not in data:
        raise BlockforgeError(
            f"{label} has neither PEFT's `peft_type` nor mlx-lm's `lora_parameters`"
        )
    if (method := data["peft_type"]) != "LORA":
        raise BlockforgeError(
            f"{label}: `peft_type` is {shown(method)}, and only LORA is merged here; {_MERGE_IT}"
        )
    peft = _checked(PeftConfig, config)
    if isinstance(init := peft.init_lora_weights, str) and init.lower() not in _KEEP_THE_BASE:
        raise BlockforgeError(
            f"{label}: with `init_lora_weights` {shown(init)}, the adapter is for base weights "
            f"that PEFT has changed; {_MERGE_IT}"
        )
    others = peft.model_extra or {}
    if unknown := [f"`{name}`" for name in others if others[name] and name not in _WITHOUT_EFFECT]:
        raise BlockforgeError(
            f"{label} sets {listed(unknown)}, and only a plain LoRA or DoRA is merged here. If "
            f"that has no effect on what the model computes, remove it; otherwise {_MERGE_IT}"
        )
    return AdapterSettings(label, peft)


def _checked(fields: type[_Fields], config: ModelConfig) -> _Fields:
    try:
        return fields.model_validate(config.data)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"is {shown(first['input'])}: {first['msg']}"
        field = listed([dotted(first["loc"][:2]).removesuffix(".bool")])
        raise BlockforgeError(
            f"{config.label}: `{field}` {'is missing' if first['type'] == 'missing' else cause}"
        ) from None
