"""Small models, and ways to compare one with its distributed self."""

import torch
from torch import nn
from torch.nn import functional as F

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 50}
SIZES |= {"max_position_embeddings": 300, "initializer_range": 0.3}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


class Skip(nn.Module):
    """What its first layer makes is read again by its last."""

    def __init__(self, dropout=0.0, norm=nn.LayerNorm):
        super().__init__()
        self.first = nn.Linear(6, 16)
        self.norm = norm(16)
        self.dropout = nn.Dropout(dropout)
        self.middle = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        self.last = nn.Linear(32, 3)

    def forward(self, x, gain=1.0):
        early = self.first(x).tanh()
        late = self.middle(self.dropout(self.norm(early)))
        return self.last(torch.cat([early, F.gelu(late)], -1)) * gain


def skip(**options):
    torch.manual_seed(0)
    return Skip(**options)


def rows(count=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 6, generator=generator), torch.randint(
        3, (count,), generator=generator
    )


def tokens(count=4, length=7, seed=0):
    return torch.randint(1, 50, (count, length), generator=torch.Generator().manual_seed(seed))


def language_model(family="gpt2", **changes):
    import transformers

    own = NO_DROPOUT if family == "gpt2" else {"intermediate_size": 24, "num_key_value_heads": 1}
    if family.startswith(("gemma", "qwen3")):
        own = own | {"head_dim": 8}
    if family == "gpt_neox":
        own = {"intermediate_size": 24}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | own | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=10 * tolerance, atol=tolerance)


def distance(found, expected):
    """Return how far apart two tensors, or two dicts of them, are as a share of the second."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = (torch.cat([d[n].flatten() for n in expected]) for d in (found, expected))
    assert found.shape == expected.shape
    return float((found - expected).detach().norm() / expected.detach().norm())


def decode(model, sequence, first):
    """Return the logits after the `first` tokens, and after each later one."""
    request = model.decoder().open()
    pieces = [sequence[:first], *([token] for token in sequence[first:])]
    logits = torch.stack([request.extend(piece) for piece in pieces])
    request.close()
    return logits


def gradients(model):
    return {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(model, local):
    assert_close(gradients(model), gradients(local))


def assert_same_weights(model, local, tolerance=1e-5):
    assert_close(model.state_dict(), local.state_dict(), tolerance)
