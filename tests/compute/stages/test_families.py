"""Each family, as miners build it from plain options, against `transformers`' own class."""

import pytest
import torch
import transformers

from node.poster.stages.model.families import FAMILIES, UndescribedError, build_empty, describe
from tests.compute.stages.models import (
    assert_close,
    assert_same_gradients,
    decode,
    distance,
    gradients,
    language_model,
    tokens,
)

pytestmark = pytest.mark.slow

WINDOW = {"sliding_window": 4}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
SLIDING = ALTERNATING | {"use_sliding_window": True}
GROUPS = {"num_attention_heads": 4, "num_key_value_heads": 2}
SHORT = {"original_max_position_embeddings": 16, "rope_theta": 100.0, "factor": 4.0}
LLAMA_3 = SHORT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BY_LAYER = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
}
CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3}
MULTIPLIERS = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4}
OPTIONS = [
    ("gemma", {"attention_bias": True}),
    ("gemma2", WINDOW | CAPS),
    ("gemma3_text", ALTERNATING | CAPS | {"rope_parameters": BY_LAYER}),
    ("gpt2", {}),
    (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu", "n_inner": 8},
    ),
    ("gpt_neox", {}),
    ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "quick_gelu"}),
    ("granite", MULTIPLIERS | {"attention_multiplier": 0.2}),
    ("llama", GROUPS | {"rope_parameters": LLAMA_3, "mlp_bias": True, "head_dim": 6}),
    ("mistral", WINDOW),
    ("olmo2", GROUPS),
    ("phi", {"qk_layernorm": True, "tie_word_embeddings": True, "hidden_act": "relu2"}),
    ("phi3", WINDOW | {"partial_rotary_factor": 0.5}),
    ("qwen2", SLIDING | {"rope_parameters": SHORT | {"rope_type": "yarn"}}),
    ("qwen3", SLIDING),
    ("smollm3", SLIDING | {"no_rope_layers": [1, 0, 1]}),
    ("stablelm", {"use_qkv_bias": True}),
    ("stablelm", {"qk_layernorm": True, "use_parallel_residual": True}),
    ("starcoder2", WINDOW),
]
RATES = {
    "gpt2": ("embd_pdrop", "attn_pdrop", "resid_pdrop"),
    "gpt_neox": ("hidden_dropout",),
    "llama": ("attention_dropout",),
    "phi": ("embd_pdrop", "resid_pdrop"),
    "phi3": ("embd_pdrop", "resid_pdrop"),
    "stablelm": ("hidden_dropout",),
    "starcoder2": ("embedding_dropout", "residual_dropout"),
}


def shaken(family, **options):
    """Return a model whose norms and biases are no longer ones and zeros."""
    model = language_model(family, **options)
    model.set_attn_implementation("eager")  # The fused kernel cannot cap attention's scores.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def test_every_family_has_a_case():
    assert {family for family, _ in OPTIONS} == FAMILIES.keys()


@pytest.mark.parametrize(("family", "options"), OPTIONS, ids=[family for family, _ in OPTIONS])
def test_each_family_matches_its_own_forward_backward_and_cache(distribute, wide, family, options):
    local, ids = shaken(family, **options), tokens(2)
    ids[0, 1] = 0  # Some families give the padding token's row no gradient.
    model, _ = distribute(local, stages=2, micro_batches=1)
    assert model.job, "only a language model hires before its first call"
    mask = (torch.arange(7) < torch.tensor([[7], [5]])).long()
    given = {"attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    found, expected = model(ids, **given, return_logits=True), local(ids, **given)
    assert_close((found.loss, found.logits), (expected.loss, expected.logits))
    (found.loss + expected.loss).backward()
    assert_same_gradients(model, local)
    assert torch.equal(decode(model, ids[0].tolist(), 6), found.logits[0, 5:])


@pytest.mark.parametrize(("family", "rate"), [(f, r) for f, rates in RATES.items() for r in rates])
def test_each_rate_drops_what_it_does_in_its_family(distribute, wide, family, rate):
    local, ids = shaken(family, num_hidden_layers=1, **{rate: 1.0}), tokens(1)
    model, _ = distribute(local, stages=1)
    assert_close(model(ids).logits, local(ids).logits)


def test_blocks_that_share_a_program_draw_numbers_of_their_own(distribute):
    local = language_model("gpt2", num_hidden_layers=2, resid_pdrop=0.5, hidden_size=48)
    for name, parameter in local.named_parameters():
        parameter.data.fill_(name.endswith(("mlp.c_proj.bias", "ln_f.weight")))
    local.lm_head.weight = torch.nn.Parameter(torch.eye(50, 48))
    local.config.tie_word_embeddings = False
    model, _ = distribute(local, stages=1)
    # Each feature was kept by neither block, by one or by both.
    assert len(model(tokens(1)).logits[0, 0, :48].unique()) == 3


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_narrow_products_stay_near_float32(distribute, family):
    local, ids = shaken(family), tokens()
    model, _ = distribute(local, stages=2)
    found, expected = model(ids, labels=ids, return_logits=True), local(ids, labels=ids)
    (found.loss + expected.loss).backward()
    assert 1e-6 < distance(found.logits, expected.logits) < 1e-3
    assert distance(gradients(model), gradients(local)) < 2e-3


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("family", "options"), [OPTIONS[n] for n in (2, 3, 8)], ids=lambda x: str(x)[:6]
)
def test_a_tokens_bits_depend_on_nothing_but_the_tokens_before_it(
    distribute, family, options, training
):
    local, ids = shaken(family, **options), tokens(3, 90)
    model, _ = distribute(local, stages=2, micro_batches=1, training=training)
    alone = model.eval()(ids[:1]).logits[0]
    assert torch.equal(model(ids).logits[0], alone)
    padded = model(ids, attention_mask=(torch.arange(90) < 9).expand(3, 90)).logits
    assert torch.equal(padded[0, :9], alone[:9])
    assert torch.equal(model(ids[:1, :9]).logits[0], alone[:9])
    for first in (1, 83):
        assert torch.equal(decode(model, ids[0].tolist(), first), alone[first - 1 :])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_padding_on_the_left_and_packed_texts_are_kept_apart(distribute, wide, family):
    local, ids = language_model(family), tokens(2)
    model, _ = distribute(local, stages=1, micro_batches=1)
    mask = (torch.arange(7) >= torch.tensor([[0], [3]])).long()
    packed = torch.tensor([[0, 1, 2, 0, 1, 0, 1], [5, 6, 7, 8, 0, 1, 2]])
    for given in (
        {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(0)},
        {"position_ids": packed},
    ):
        assert_close(model(ids, **given).logits, local(ids, **given, use_cache=False).logits)


def test_a_step_changes_the_weights_that_a_sequence_is_extended_with(distribute):
    model, _ = distribute(language_model("llama"), stages=1)
    ids = tokens(1)
    before = decode(model, ids[0].tolist(), 7)
    model(ids, labels=ids).loss.backward()
    model.create_optimizer(lr=0.1).step()
    after = decode(model, ids[0].tolist(), 7)
    assert not torch.equal(after, before)
    assert torch.equal(after, model(ids).logits[0, -1:])


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"rope_parameters": SHORT | {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ("llama", {"hidden_act": "mish"}, "activation is 'mish'"),
        ("llama", {"is_causal": False}, "sets is_causal"),
        ("llama", {"per_layer_config": {1: {"pretraining_tp": 2}}}, "sets per_layer_config"),
        ("llama", {"num_hidden_layers": 0}, "no blocks"),
        ("llama", {"vocab_size": 1 << 22}, "its vocabulary is not one that miners take"),
        ("gemma", {"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
        ("gpt2", {"add_cross_attention": True}, "sets add_cross_attention"),
    ],
)
def test_a_setting_that_miners_would_get_wrong_is_named(family, options, reason):
    config = transformers.AutoConfig.for_model(family, **{"num_hidden_layers": 2} | options)
    with pytest.raises(UndescribedError, match=reason):
        describe(build_empty(config))


def test_a_model_that_miners_cannot_build_is_traced_and_the_log_says_why(distribute, wide, caplog):
    local, ids = language_model("llama", num_hidden_layers=1, is_causal=False), tokens()
    model, _ = distribute(local, stages=1)
    assert model.job is None
    assert "cannot generate: it sets is_causal" in caplog.text
    assert_close(model(ids).logits, local(ids).logits)
