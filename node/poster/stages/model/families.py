"""Describe a Hugging Face causal language model in the plain options that miners build from."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from pydantic import ValidationError

from market.compute.stages.language_options import MAX_POSITIONS, Activation, Language, Role


class UndescribedError(Exception):
    """The message says what miners would compute otherwise than the model does."""


_MODULES: dict[Role, str] = {
    "tokens": "model.embed_tokens",
    "before_head": "model.norm",
    "head": "lm_head",
    "before_attention": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_key_value": "self_attn.qkv_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "output": "self_attn.o_proj",
    "before_mlp": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "gate_up": "mlp.gate_up_proj",
    "down": "mlp.down_proj",
}
"""Most families give their modules these names. A model has only some of them."""
_LATE_NORMS: dict[Role, str] = {
    "after_attention": "post_attention_layernorm",
    "before_mlp": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}


@dataclass(frozen=True)
class _Family:
    modules: Mapping[Role, str] = field(default_factory=dict)
    """These replace the usual names."""
    options: Mapping[str, object] = field(default_factory=dict)
    dropout: Mapping[str, str] = field(default_factory=dict)
    """This names the setting behind each rate, other than `attention_dropout`."""


def _residual(setting: str, **others: str) -> dict[str, str]:
    return {"attention": setting, "mlp": setting, **others}


_GEMMA_2 = _Family(_LATE_NORMS, {"norm": "offset_rms"})
FAMILIES: dict[str, _Family] = {
    **dict.fromkeys(("granite", "llama", "mistral", "qwen2", "qwen3", "smollm3"), _Family()),
    "gemma": _Family(options={"norm": "offset_rms"}),
    "gemma2": _GEMMA_2,
    "gemma3_text": _GEMMA_2,
    "gpt2": _Family(
        {
            "tokens": "transformer.wte",
            "positions": "transformer.wpe",
            "before_head": "transformer.ln_f",
            "before_attention": "ln_1",
            "before_mlp": "ln_2",
            "query_key_value": "attn.c_attn",
            "output": "attn.c_proj",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        },
        {"prefix": "transformer.h", "norm": "layer", "is_transposed": True},
        _residual("resid_pdrop", embedding="embd_pdrop", weights="attn_pdrop"),
    ),
    "gpt_neox": _Family(
        {
            "tokens": "gpt_neox.embed_in",
            "before_head": "gpt_neox.final_layer_norm",
            "query_key_value": "attention.query_key_value",
            "output": "attention.dense",
            "up": "mlp.dense_h_to_4h",
            "down": "mlp.dense_4h_to_h",
        },
        {"prefix": "gpt_neox.layers", "norm": "layer", "is_interleaved": True},
        _residual("hidden_dropout", embedding="hidden_dropout"),
    ),
    "olmo2": _Family(_LATE_NORMS, {"head_norms": "joint"}),
    "phi": _Family(
        {
            "before_head": "model.final_layernorm",
            "output": "self_attn.dense",
            "query_norm": "self_attn.q_layernorm",
            "key_norm": "self_attn.k_layernorm",
            "up": "mlp.fc1",
            "down": "mlp.fc2",
        },
        {"norm": "layer", "is_parallel": True},
        _residual("resid_pdrop", embedding="embd_pdrop"),
    ),
    "phi3": _Family(dropout=_residual("resid_pdrop")),
    "stablelm": _Family(
        {"query_norm": "self_attn.q_layernorm.norms", "key_norm": "self_attn.k_layernorm.norms"},
        {"norm": "layer", "head_norms": "separate"},
        {"mlp": "hidden_dropout"},
    ),
    "starcoder2": _Family(
        {"up": "mlp.c_fc", "down": "mlp.c_proj"},
        {"norm": "layer"},
        _residual("residual_dropout", embedding="embedding_dropout"),
    ),
}
"""The keys are `model_type`s."""

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    **{"quick_gelu": "quick_gelu", "relu": "relu", "relu2": "relu2"},
}
_ROPES = ("default", "linear", "llama3", "yarn")
"""Only these are allowed. The others remember the longest sequence that they have seen."""
_FULL, _SLIDING = "full_attention", "sliding_attention"
_KNOWN_SETTINGS = """
    activation_function attention_bias attention_dropout attention_multiplier attn_logit_softcapping
    attn_pdrop bos_token_id classifier_dropout embd_pdrop embedding_dropout embedding_multiplier
    eos_token_id final_logit_softcapping head_dim hidden_act hidden_activation hidden_dropout
    hidden_size initializer_range intermediate_size is_decoder layer_norm_eps layer_norm_epsilon
    layer_types logits_scaling max_position_embeddings max_window_layers mlp_bias n_embd n_head
    n_inner n_layer n_positions no_rope_layer_interval no_rope_layers norm_epsilon
    num_attention_heads num_hidden_layers num_key_value_heads original_max_position_embeddings
    pad_token_id pretraining_tp qk_layernorm query_pre_attn_scalar reorder_and_upcast_attn
    resid_pdrop residual_dropout residual_multiplier rms_norm_eps rope_parameters
    scale_attn_by_inverse_layer_idx scale_attn_weights sliding_window summary_activation
    summary_first_dropout summary_proj_to_labels summary_type summary_use_proj tie_word_embeddings
    use_bias use_cache use_parallel_residual use_qkv_bias use_sliding_window vocab_size
"""
"""Miners follow these settings, or they change no result. Any other must keep its default."""


def model_class(config: Any) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def build_empty(config: Any) -> Any:
    """Return the model that follows from a config, with its buffers and no weights."""
    with torch.device("meta"):
        model = model_class(config)(copy.deepcopy(config))
    fill_buffers(model)
    return model.eval()


def fill_buffers(model: Any) -> None:
    """Give the buffers of a model on the meta device the values that follow from its config."""
    for module in model.modules():
        for name, buffer in (buffers := dict(module.named_buffers(recurse=False))).items():
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
        if buffers:
            model._init_weights(module)


def describe(model: Any) -> Language:
    """Return the options of a model from `build_empty`, or raise `UndescribedError`."""
    config, family = model.config, FAMILIES[model.config.model_type]
    settings, tokens = _own_settings(config), model.get_input_embeddings()
    options: dict[str, Any] = {"prefix": "model.layers", "norm": "rms", **family.options}
    names, start = _MODULES | dict(family.modules), f"{options['prefix']}.0."
    attention = names["output"].partition(".")[0]
    attentions = [getattr(block, attention) for block in model.get_submodule(options["prefix"])]
    if not attentions:
        raise UndescribedError("it has no blocks")
    rotations, turned = _rotations(model, settings, len(attentions))
    windows = _windows(settings, len(attentions))
    rates = {"weights": "attention_dropout", **family.dropout}
    is_capped = config.model_type == "gemma2"  # Gemma 3 has the setting, and never applies it.
    options = {
        "vocabulary": config.vocab_size,
        "positions": config.max_position_embeddings,
        "width": config.hidden_size,
        "inner_width": _either(settings, "intermediate_size", "n_inner") or 4 * config.hidden_size,
        "heads": config.num_attention_heads,
        "cached_heads": settings.get("num_key_value_heads") or config.num_attention_heads,
        "head_width": _either(vars(attentions[0]), "head_dim", "head_size"),
        "blocks": [
            {"scale": each.scaling, "window": window, "rotation": rotation}
            for each, window, rotation in zip(attentions, windows, turned, strict=True)
        ],
        "rotations": rotations,
        "modules": _modules(model, names, start),
        "activation": _activation(settings),
        "eps": _either(
            settings, "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"
        ),
        "is_parallel": settings.get("use_parallel_residual", False),
        "is_tied": model.get_output_embeddings().weight is tokens.weight,
        "padding_token": tokens.padding_idx,
        "token_scale": float(getattr(tokens, "embed_scale", 1)),
        "input_scale": settings.get("embedding_multiplier", 1),
        "residual_scale": settings.get("residual_multiplier", 1),
        "logit_scale": float(1 / torch.tensor(settings.get("logits_scaling", 1.0))),
        "score_cap": (is_capped and settings["attn_logit_softcapping"]) or 0,
        "logit_cap": settings.get("final_logit_softcapping") or 0,
        "dropout": {place: settings[name] or 0 for place, name in rates.items()},
    } | options
    try:
        return Language.model_validate(options)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "shape"
        raise UndescribedError(
            f"its {place} is not one that miners take ({first['msg']})"
        ) from None


def _own_settings(config: Any) -> dict[str, Any]:
    """Return the settings that the family declares. A config may carry others, which none reads."""
    shared = {each.name for each in dataclasses.fields(transformers.PreTrainedConfig)}
    declared = [each for each in dataclasses.fields(config) if each.name not in shared]
    if getattr(config, "is_heterogeneous", False):
        raise UndescribedError("it sets per_layer_config")
    if not getattr(config, "is_causal", True):
        raise UndescribedError("it sets is_causal")
    for each in declared:
        is_default = (getattr(config, each.name) or None) == (each.default or None)
        if not (is_default or each.name in _KNOWN_SETTINGS.split()):
            raise UndescribedError(f"it sets {each.name}")
    return {each.name: getattr(config, each.name) for each in declared}


def _either(settings: Mapping[str, Any], *names: str) -> Any:
    return next(settings[name] for name in names if name in settings)


def _activation(settings: Mapping[str, Any]) -> Activation:
    name = _either(settings, "hidden_activation", "hidden_act", "activation_function")
    if name not in _ACTIVATIONS:
        raise UndescribedError(f"its activation is {name!r:.40}")
    return _ACTIVATIONS[name]


def _modules(model: Any, names: Mapping[Role, str], start: str) -> list[dict[str, object]]:
    """Return those of `names` that the model has. `start` begins the names in its first block."""
    modules = dict(model.named_modules())
    found = {role: modules.get(start + name, modules.get(name)) for role, name in names.items()}
    return [
        {"role": role, "name": names[role], "has_bias": getattr(module, "bias", None) is not None}
        for role, module in found.items()
        if module is not None
    ]


def _windows(settings: Mapping[str, Any], count: int) -> list[int]:
    kinds = settings.get("layer_types") or [_SLIDING] * count
    if odd := sorted(set(kinds) - {_FULL, _SLIDING}):
        raise UndescribedError(f"it has layers of the type {odd[0]!r:.40}")
    window = settings.get("sliding_window")
    window = MAX_POSITIONS if window is None else min(window, MAX_POSITIONS)
    return [window if kind == _SLIDING else MAX_POSITIONS for kind in kinds[:count]]


def _rotations(
    model: Any, settings: Mapping[str, Any], count: int
) -> tuple[list[dict[str, object]], list[int | None]]:
    """Return the rotary embeddings, with the model's own frequencies, and each block's number."""
    if (rotary := getattr(model.base_model, "rotary_emb", None)) is None:
        return [], [None] * count
    by_type = isinstance(rotary.rope_type, dict)
    kinds = {f"{n}_": kind for n, kind in rotary.rope_type.items()} if by_type else {}
    kinds = kinds or {"": rotary.rope_type}
    if odd := [kind for kind in kinds.values() if kind not in _ROPES]:
        raise UndescribedError(f"its rope_type is {odd[0]!r:.40}")
    rotations = [
        {
            "frequencies": getattr(rotary, f"{start}inv_freq").float().tolist(),
            "amplitude": getattr(rotary, f"{start}attention_scaling"),
        }
        for start in kinds
    ]
    starts = [f"{kind}_" for kind in settings["layer_types"]] if by_type else [""] * count
    if not kinds.keys() >= set(starts):
        raise UndescribedError("some of its layers have no rope_parameters")
    has_one = settings.get("no_rope_layers") or [True] * count
    return rotations, [list(kinds).index(starts[n]) if has_one[n] else None for n in range(count)]
