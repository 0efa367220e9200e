"""Generates one answer to a prompt, token by token."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import SequenceBiasLogitsProcessor

from market.base.errors import InputError
from node.web.inference.bodies import Sampling
from node.web.inference.decoder import Decoder
from node.web.inference.generation import context_length, generate, validate_tokens
from node.web.inference.refusals import ApiError
from node.web.inference.replies import Choice, TokenText
from node.web.inference.text import Detokenizer, StopStrings
from node.web.inference.vocabulary import Vocabulary

# Dividing the logits by a lower temperature would overflow.
_LEAST_TEMPERATURE = 1e-5
_LEAST_SHARE = 256
_OVERRIDES: dict[str, Any] = {
    **dict.fromkeys(("max_length", "max_time", "stop_strings")),
    **dict.fromkeys(("num_beams", "num_return_sequences"), 1),
}


class TextWriter:
    def __init__(self, decoder: Decoder, vocabulary: Vocabulary, concurrency: int) -> None:
        self.decoder = decoder
        self.vocabulary = vocabulary
        self.room = decoder.room
        self._context = min(context_length(decoder) or self.room, self.room)
        self._share = max(_LEAST_SHARE, self.room // concurrency)

    def token_limit(self, prompt: Sequence[int], wanted: int | None, usual: int, param: str) -> int:
        """Return how many tokens may follow, or refuse a prompt that leaves too little room."""
        try:
            validate_tokens(self.decoder, prompt)
        except InputError as error:
            raise ApiError(str(error), param=param) from None
        left = self._context - len(prompt)
        if left < (wanted or 1):
            raise ApiError(
                f"This model's maximum context length is {self._context:,} tokens, but the prompt "
                f"has {len(prompt):,} and the answer needs {wanted or 1:,}. Shorten either.",
                code="context_length_exceeded",
                param=param,
            )
        return wanted or min(usual, left, self._share)

    def validate_biases(self, sampling: Sampling) -> None:
        size = self.decoder.config.vocab_size
        if not all(0 <= token < size for token in sampling.logit_bias):
            raise ApiError(f"The model's token ids are 0 to {size - 1}.", param="logit_bias")

    def write(self, choice: Choice, on_token: Callable[[TokenText], None]) -> None:
        """Generate a choice, and call `on_token` after each token. If that raises, stop."""
        config, sampling = self.decoder.generation_config, choice.sampling
        turn_end = self.vocabulary.end if choice.is_chat else None
        ends = [*_listed(config.eos_token_id), *_listed(turn_end)]
        detokenizer = Detokenizer(self.vocabulary.decode, () if choice.is_chat else choice.prompt)
        stops = StopStrings([*sampling.stop, *_listed(config.stop_strings)])

        def is_done(sequences: Tensor, _scores: object) -> Tensor:
            token, count = int(sequences[0, -1]), sequences.shape[1] - len(choice.prompt)
            text = "" if token in ends else stops.add(detokenizer.add(token))
            is_last = token in ends or stops.is_met or count == choice.max_tokens
            if is_last:
                text += stops.add(detokenizer.rest()) + stops.rest()
            ending: Any = "stop" if token in ends or stops.is_met else "length"
            on_token(TokenText(choice.index, text, ending if is_last else None))
            return torch.tensor([is_last])

        prompt = torch.tensor([choice.prompt])
        generate(
            self.decoder,
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=choice.max_tokens,
            eos_token_id=ends or None,
            stopping_criteria=[is_done],
            logits_processor=_processors(choice),
            generator=_generator(choice),
            **_OVERRIDES,
            **self._options(choice),
        )

    def _options(self, choice: Choice) -> dict[str, Any]:
        """Return the options for `generate`. Those left out follow the model's config."""
        sampling = choice.sampling
        options = sampling.model_dump(include={"repetition_penalty"}, exclude_none=True)
        is_greedy = sampling.temperature is not None and sampling.temperature < _LEAST_TEMPERATURE
        if is_greedy or not choice.is_sampling:
            return {**options, "do_sample": False}
        shaping = sampling.model_dump(
            include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True
        )
        # By default `transformers` keeps the 50 likeliest tokens, but OpenAI keeps all.
        top_k = self.decoder.generation_config.top_k or 0
        return {**options, "do_sample": True, "top_k": top_k, **shaping}


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _generator(choice: Choice) -> torch.Generator:
    """Give a choice its own generator, so that a seed fixes it whatever else is running."""
    generator = torch.Generator()
    if choice.sampling.seed is None:
        generator.seed()
    else:
        generator.manual_seed((choice.sampling.seed + 1_000_003 * choice.index) % 2**64)
    return generator


def _processors(choice: Choice) -> list[Any]:
    sampling = choice.sampling

    def penalise(sequences: Tensor, scores: Tensor) -> Tensor:
        written = Counter(sequences[0, len(choice.prompt) :].tolist())
        counts, scores = torch.tensor(list(written.values())), scores.clone()
        scores[0, list(written)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return scores

    processors: list[Any] = []
    if sampling.presence_penalty or sampling.frequency_penalty:
        processors.append(penalise)
    if sampling.logit_bias:
        biases: Any = {(token,): bias for token, bias in sampling.logit_bias.items()}
        processors.append(SequenceBiasLogitsProcessor(biases))
    return processors
