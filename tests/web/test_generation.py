"""These tests compare `generate` over a decoder with `transformers` on the whole model."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from market.base.errors import InputError, PeerError, TaskError
from node.web.inference.generation import generate
from node.web.inference.text import Detokenizer, StopStrings
from node.web.inference.vocabulary import Vocabulary
from tests.decoders import CONTEXT, LocalDecoder

PROMPTS = ["Once upon a time", "Hi", "A longer prompt than the others"]
ONE = torch.tensor([[5, 6, 7]])


@pytest.fixture
def decoder(llama):
    return LocalDecoder(llama[0])


@pytest.fixture
def batch(llama):
    return llama[1](PROMPTS, padding=True, return_tensors="pt")


class Recorder:
    def __init__(self):
        self.got = []

    def put(self, tokens):
        self.got.append(tokens.tolist())

    def end(self):
        self.got.append("end")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": None, "max_length": 40, "use_cache": True},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [3, 4]},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "num_return_sequences": 2},
        {"do_sample": True, "eos_token_id": list(range(1, 60)), "pad_token_id": 256},
        {"eos_token_id": list(range(128)), "min_new_tokens": 3},
        {"prefix_allowed_tokens_fn": lambda row, _: [row + 10, row + 20]},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_padded_batch_gives_the_tokens_that_transformers_gives(llama, decoder, batch, options):
    options, ours, theirs = {"max_new_tokens": 10, **options}, Recorder(), Recorder()
    torch.manual_seed(1)
    expected = llama[0].generate(**batch, **options, streamer=theirs)
    torch.manual_seed(1)
    assert generate(decoder, **batch, **options, streamer=ours).tolist() == expected.tolist()
    assert ours.got == theirs.got
    assert all(request.is_closed for request in decoder.requests)


def test_neither_padding_nor_a_finished_row_is_computed(decoder, batch):
    def allowed(row, tokens):
        return [0] if row == 1 and tokens[-1] == 9 else [9]

    generate(decoder, **batch, max_new_tokens=6, prefix_allowed_tokens_fn=allowed)
    lengths = [len(request.tokens) for request in decoder.requests]
    assert lengths == [len(PROMPTS[0]) + 5, len(PROMPTS[1]) + 1, len(PROMPTS[2]) + 5]


def test_arguments_beat_a_given_config_which_beats_the_models(decoder):
    decoder.generation_config.update(max_new_tokens=3, suppress_tokens=list(range(256)))
    given = transformers.GenerationConfig(max_new_tokens=2)
    assert generate(decoder, ONE)[0, 3:].tolist() == [256] * 3
    assert generate(decoder, ONE, given)[0, 3:].tolist() == [256] * 2
    assert generate(decoder, ONE, given, max_new_tokens=1)[0, 3:].tolist() == [256]


def test_scores_and_stop_strings_are_as_transformers_has_them(llama, decoder):
    model, tokenizer = llama
    letters = tokenizer.encode("abcdefgh")
    options = {"max_new_tokens": 12, "prefix_allowed_tokens_fn": lambda *_: letters}
    stop = tokenizer.decode(model.generate(ONE, **options)[0, 6:8])
    options |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    options |= {"stop_strings": [stop], "tokenizer": tokenizer}
    ours, theirs = generate(decoder, ONE, **options), model.generate(ONE, **options)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert ours.sequences.shape[1] <= 8
    torch.testing.assert_close((ours.scores, ours.logits), (theirs.scores, theirs.logits))


def test_generation_ends_at_the_last_position(decoder):
    with pytest.warns(UserWarning, match="last position"):
        generate(decoder, torch.full((1, CONTEXT - 2), 9), max_new_tokens=50, eos_token_id=None)
    assert len(decoder.requests[0].tokens) == CONTEXT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 4}, "Pass num_beams=1"),
        ({"generation_config": transformers.GenerationConfig(num_beams=2)}, "Pass num_beams=1"),
        ({"output_hidden_states": True}, "does not support output_hidden_states"),
        ({"assistant_model": object()}, "takes no 'assistant_model'"),
        ({"custom_generate": "some/code"}, "takes no 'custom_generate'"),
        ({"max_new_token": 3}, "takes no 'max_new_token'"),
        ({"stop_strings": "a"}, "tokenizer="),
        ({"attention_mask": torch.tensor([[1, 1, 0]])}, "padding_side"),
        ({"inputs": ONE + 300}, "0 to 256"),
        ({"inputs": ONE[0]}, r"shape \(batch, length\)"),
        ({"inputs": "Hello"}, r"shape \(batch, length\)"),
        ({"inputs": torch.full((1, CONTEXT + 1), 9)}, "Shorten it"),
    ],
)
def test_what_is_left_out_is_refused_before_anything_is_spent(decoder, options, message):
    with pytest.raises(InputError, match=message):
        generate(decoder, **{"inputs": ONE, "max_new_tokens": 2, **options})
    assert not decoder.requests


def test_a_failure_frees_every_cache_and_ends_the_stream(decoder, batch):
    def fail(steps):
        if steps == 2:
            raise PeerError("Gone.")

    decoder.before, streamer = fail, Recorder()
    with pytest.raises(PeerError):
        generate(decoder, **batch, max_new_tokens=5, streamer=streamer)
    assert [request.is_closed for request in decoder.requests] == [True] * 3
    assert streamer.got[3:] == ["end"]


def test_scores_that_are_not_numbers_are_the_models_fault(decoder):
    decoder.logits = lambda *_: torch.full((257,), torch.nan)
    with pytest.raises(TaskError, match="not numbers"):
        generate(decoder, ONE, max_new_tokens=1, do_sample=True)


def spell(decode, tokens, before=()):
    speller = Detokenizer(decode, before)
    return [*map(speller.add, tokens), speller.rest()]


def test_a_character_is_never_split(llama):
    vocabulary = Vocabulary(llama[1])
    tokens = vocabulary.encode("é🙂a日")
    assert spell(vocabulary.decode, tokens) == ["", "é", "", "", "", "🙂", "a", "", "", "日", ""]
    assert "".join(spell(vocabulary.decode, tokens[:-1])) == "é🙂a\ufffd"
    assert "".join(spell(vocabulary.decode, tokens[1:])) == "\ufffd🙂a日"


def test_spaces_and_bytes_survive_a_tokenizer_that_strips_and_falls_back():
    names = ["▁one", "▁two", "▁", *(f"<0x{byte:02X}>" for byte in "日".encode())]
    tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    tokens = [1, 3, 4, 5, 3, 4, 5, 2, 0]
    assert "".join(spell(tokenizer.decode, tokens)) == "two日日  one"
    assert "".join(spell(tokenizer.decode, tokens, before=[0])) == " two日日  one"
    assert "".join(spell(tokenizer.decode, tokens[1:], before=[0, 3, 4, 5])) == "日日  one"


@pytest.mark.parametrize(
    ("strings", "pieces", "shown", "is_met"),
    [
        (["END"], ["aE", "N", "Db", "c"], ["a", "", "", "", ""], True),
        (["END"], ["aE", "N", "x", "E"], ["a", "", "ENx", "", "E"], False),
        (["aab"], ["a", "a", "a", "b"], ["", "", "a", "", ""], True),
        (["c", "bcd", ""], ["abcd"], ["a", ""], True),
    ],
)
def test_no_part_of_a_stop_string_is_shown(strings, pieces, shown, is_met):
    stops = StopStrings(strings)
    assert ([*map(stops.add, pieces), stops.rest()], stops.is_met) == (shown, is_met)
