"""Language models that run in the test's own process."""

import threading

import torch
import transformers

from tests.pretrained import END, byte_tokenizer

CONTEXT = 128
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}"
    "{{ raise_exception('A system message comes first') }}{% endif %}"
    "{{ message.role }}:{{ message.content }}" + END + "{% endfor %}assistant:"
)


def tiny_llama():
    tokenizer = byte_tokenizer(pad_token=END, padding_side="left", chat_template=TEMPLATE)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.5,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval(), tokenizer


class LocalDecoder:
    """`before` is called with a request's number of earlier steps, and may wait or raise."""

    room = 16 * CONTEXT

    def __init__(self, model):
        self.model = model
        self.config = model.config
        self.generation_config = transformers.GenerationConfig.from_model_config(model.config)
        self.before = lambda steps: None
        self.requests = []
        self.closing = threading.Condition()

    def open(self):
        self.requests.append(request := LocalRequest(self))
        return request

    def logits(self, request, tokens):
        with torch.no_grad():
            return self.model(torch.tensor([tokens]), cache=request.cache).logits[0, -1]

    def wait_until_closed(self):
        with self.closing:
            assert self.closing.wait_for(lambda: all(r.is_closed for r in self.requests), 30)


class Parrot(LocalDecoder):
    """Says its `lines`, and then the end token."""

    lines = ()

    def logits(self, request, tokens):
        token = self.lines[request.steps] if request.steps < len(self.lines) else 0
        return 50 * torch.eye(self.config.vocab_size)[token]


class LocalRequest:
    def __init__(self, decoder):
        self.decoder = decoder
        self.cache = transformers.DynamicCache(config=decoder.config)
        self.tokens, self.steps, self.is_closed = [], 0, False

    def extend(self, tokens):
        assert not self.is_closed
        self.decoder.before(self.steps)
        logits = self.decoder.logits(self, tokens)
        self.tokens += tokens
        self.steps += 1
        return logits

    def close(self):
        with self.decoder.closing:
            self.is_closed = True
            self.decoder.closing.notify_all()
