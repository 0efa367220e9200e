"""Implements `generate` for a model whose layers are elsewhere.

`transformers` reads the arguments, and builds the logits processors and stopping criteria. The
loop is ours, so that no padding and no finished row is computed, or paid for.
"""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    StopStringCriteria,
)
from transformers.generation.utils import GenerateDecoderOnlyOutput

from market.base.errors import InputError, TaskError
from node.web.inference.decoder import Decoder

_CONCURRENT_ROWS = 16
_ARGUMENTS = {
    "input_ids",
    "attention_mask",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
}
_NEUTRAL_VALUES = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    **dict.fromkeys(("output_attentions", "output_hidden_states", "token_healing", "use_mtp")),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit", "dola_layers")),
    **dict.fromkeys(("constraints", "force_words_ids", "cache_implementation")),
}


def generate(
    decoder: Decoder,
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    *,
    streamer: Any = None,
    tokenizer: Any = None,
    generator: torch.Generator | None = None,
    **options: Any,
) -> Any:
    """Generate tokens, and sample from `generator` or else from torch's global generator."""
    try:
        model: Any = _ModelStub(decoder)
        defaults = model.generation_config
        chosen = {k: v for k, v in vars(generation_config or defaults).items() if v is not None}
        settings = {**vars(defaults), **chosen, **options}
        _validate_settings(settings, options)
        _validate_inputs(options.get("input_ids") if inputs is None else inputs)
        if settings.get("stop_strings"):
            options |= _stopping_at(settings["stop_strings"], tokenizer, options)
        loop = _GenerationLoop(decoder, streamer, generator)
        return model.generate(inputs, generation_config, custom_generate=loop, **options)
    finally:
        # End the stream even after a failure, or its reader would wait for ever.
        if streamer is not None:
            streamer.end()


def context_length(decoder: Decoder) -> int | None:
    return getattr(decoder.config, "max_position_embeddings", None)


def validate_tokens(decoder: Decoder, tokens: Sequence[int]) -> None:
    size = decoder.config.vocab_size
    if not tokens:
        raise InputError("The prompt is empty. Give at least one token.")
    if min(tokens) < 0 or max(tokens) >= size:
        raise InputError(f"The model's token ids are 0 to {size - 1}. Use its own tokenizer.")


def _validate_settings(settings: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    known = {*_ARGUMENTS, *vars(GenerationConfig.from_dict({}))}
    for name, value in options.items():
        if name not in known and value is not None:
            raise InputError(f"generate takes no {name!r} on miners. Check its name, or remove it.")
    for name, usual in _NEUTRAL_VALUES.items():
        if settings.get(name) and settings[name] != usual:
            raise InputError(
                f"generate on miners does not support {name}={settings[name]!r:.40}. "
                f"Pass {name}={usual}."
            )


def _validate_inputs(ids: object) -> None:
    is_batch = isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point()
    if ids is not None and not is_batch:
        raise InputError("generate takes token ids of shape (batch, length), from a tokenizer.")


def _stopping_at(strings: Any, tokenizer: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Turn stop strings into a criterion, as `transformers` gives a custom loop no tokenizer."""
    if tokenizer is None:
        raise InputError("stop_strings needs the model's tokenizer. Pass it as tokenizer=.")
    criteria = [*(options.get("stopping_criteria") or ()), StopStringCriteria(tokenizer, strings)]
    return {"stop_strings": None, "stopping_criteria": criteria}


class _ModelStub(PreTrainedModel, GenerationMixin):  # type: ignore[no-untyped-call]
    def __init__(self, decoder: Decoder) -> None:
        sizes: dict[str, Any] = {"vocab_size": decoder.config.vocab_size, "num_hidden_layers": 1}
        sizes["max_position_embeddings"] = context_length(decoder)
        super().__init__(PreTrainedConfig(**sizes))
        self.generation_config = deepcopy(decoder.generation_config)
        self.generation_config.cache_implementation = None

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> None:
        """This is never called. `generate` reads from its signature which inputs it takes."""


@dataclass(eq=False)
class _GenerationLoop:
    decoder: Decoder
    streamer: Any
    generator: torch.Generator | None

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        config, sequences = generation_config, input_ids
        prompts = _unpadded(input_ids, model_kwargs.get("attention_mask"))
        room, padding = self._room_after(prompts), _padding(config)
        is_detailed = config.return_dict_in_generate
        all_scores: Any = () if is_detailed and config.output_scores else None
        all_logits: Any = () if is_detailed and config.output_logits else None
        unsent, is_done = dict(enumerate(prompts)), torch.zeros(len(prompts), dtype=torch.bool)
        self._stream(input_ids)
        with ExitStack() as stack:
            rows = _Rows(self.decoder, len(prompts), stack)
            while unsent:
                logits = rows.extend(unsent).to(input_ids.device)
                scores = logits_processor(sequences, logits)
                all_scores = None if all_scores is None else (*all_scores, scores)
                all_logits = None if all_logits is None else (*all_logits, logits)
                tokens = self._choose(scores, config.do_sample)
                if padding is not None:
                    tokens[is_done] = padding
                sequences = torch.cat([sequences, tokens[:, None]], dim=1)
                is_done |= stopping_criteria(sequences, all_scores).cpu()
                self._stream(tokens)
                # With no end token there is no padding, and a row goes on until all are done.
                finished = is_done if padding is not None else is_done.all().expand_as(is_done)
                unsent = {n: [token] for n, token in enumerate(tokens.tolist()) if not finished[n]}
                if unsent and sequences.shape[1] - input_ids.shape[1] == room:
                    warnings.warn("Generation stopped at the model's last position.", stacklevel=2)
                    break
        if not is_detailed:
            return sequences
        return GenerateDecoderOnlyOutput(cast(Any, sequences), all_scores, all_logits)

    def _room_after(self, prompts: Sequence[Sequence[int]]) -> int | None:
        """Return how many tokens may follow. The last is never read, so it needs no position."""
        for prompt in prompts:
            validate_tokens(self.decoder, prompt)
        length, context = max(map(len, prompts)), context_length(self.decoder)
        if context is not None and length > context:
            raise InputError(
                f"The prompt has {length:,} tokens, and the model reads {context:,}. Shorten it."
            )
        return None if context is None else context - length + 1

    def _choose(self, scores: Tensor, is_sampling: bool) -> Tensor:
        if not is_sampling:
            return scores.argmax(dim=-1)
        probabilities = scores.softmax(dim=-1)
        if probabilities.isnan().any():
            raise TaskError("The model's scores are not numbers, or no token is left to choose.")
        return torch.multinomial(probabilities, 1, generator=self.generator)[:, 0]

    def _stream(self, tokens: Tensor) -> None:
        if self.streamer is not None:
            self.streamer.put(tokens.cpu())


def _unpadded(input_ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    if mask is None:
        return input_ids.tolist()
    if mask.shape != input_ids.shape:
        raise InputError("The attention mask must have the shape of the token ids.")
    if not mask[:, -1].all():
        raise InputError(
            'The batch is padded on the right. Set the tokenizer\'s padding_side="left".'
        )
    return [row[kept.bool()].tolist() for row, kept in zip(input_ids, mask, strict=True)]


def _padding(config: Any) -> int | None:
    if config.eos_token_id is None:
        return None
    token = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    return int(torch.as_tensor(token).flatten()[0])


class _Rows:
    """Runs a batch's requests in parallel, so that every stage has work."""

    def __init__(self, decoder: Decoder, count: int, stack: ExitStack) -> None:
        self._requests = [stack.enter_context(closing(decoder.open())) for _ in range(count)]
        self._pool = stack.enter_context(ThreadPoolExecutor(_CONCURRENT_ROWS))
        self._logits: dict[int, Tensor] = {}

    def extend(self, tokens: Mapping[int, Sequence[int]]) -> Tensor:
        """Append tokens to the rows that are given, and return every row's latest logits."""
        spread = map if len(tokens) == 1 else self._pool.map
        answers = spread(lambda row: self._requests[row].extend(tokens[row]), tokens)
        self._logits.update(zip(tokens, answers, strict=True))
        return torch.stack(list(self._logits.values())).float()
