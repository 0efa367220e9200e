"""Turns what a client asks for into the model's work. All of it blocks, so it runs in threads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from market.base.text import printable
from node.web.inference.bodies import MAX_CHOICES, Chat, Completion, Inference, OpenAiBody
from node.web.inference.refusals import ApiError
from node.web.inference.replies import ApiReply, ChatReply, Choice, InferReply
from node.web.inference.vocabulary import Vocabulary

if TYPE_CHECKING:
    from node.web.inference.writer import TextWriter

COMPLETION_TOKENS = 16
CHAT_TOKENS = 1024
INFER_TOKENS = 128
MAX_OUTPUT_VALUES = 2**22


@dataclass(frozen=True)
class ServedModel:
    name: str
    forward: Callable[..., Any]
    vocabulary: Vocabulary | None
    writer: "TextWriter | None"

    def validate_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"The model here is {self.name!r}, not {printable(str(name), 80)!r}."
            raise ApiError(message, HTTPStatus.NOT_FOUND, "model_not_found", "model")

    def language_model(self) -> "TextWriter":
        if self.writer is None:
            raise ApiError("This model does not write text. Use /infer.", param="model")
        return self.writer

    def plan_completion(self, body: Completion) -> ApiReply:
        self.validate_name(body.model)
        if len(body.prompt) * body.n > MAX_CHOICES:
            message = f"Prompts times n may be {MAX_CHOICES} at most. Ask for less."
            raise ApiError(message, param="n")
        vocabulary = self.language_model().vocabulary
        prompts = [vocabulary.encode(p) if isinstance(p, str) else p for p in body.prompt]
        choices = self._choices(body, prompts, body.max_tokens)
        texts = (p if isinstance(p, str) else vocabulary.decode(p) for p in body.prompt)
        echoes = [text for text in texts for _ in range(body.n)] if body.echo else []
        return ApiReply(self.name, choices, sum(map(len, prompts)), echoes)

    def plan_chat(self, body: Chat) -> ApiReply:
        self.validate_name(body.model)
        messages = [message.plain() for message in body.messages]
        prompt = self.language_model().vocabulary.encode_chat(messages)
        wanted = body.max_completion_tokens or body.max_tokens
        return ChatReply(self.name, self._choices(body, [prompt], wanted), len(prompt))

    def plan_inference(self, body: Inference) -> ApiReply:
        """Plan the answer. It samples only if the request or the model's config says so."""
        writer, options = self.language_model(), body.parameters
        if not isinstance(body.inputs, str):
            raise ApiError("This model continues text. Give inputs as a string.", param="inputs")
        writer.validate_biases(options)
        prompt = writer.vocabulary.encode(body.inputs)
        count = writer.token_limit(prompt, options.max_new_tokens, INFER_TOKENS, "inputs")
        is_shaped = bool(options.model_fields_set & {"temperature", "top_p", "top_k", "min_p"})
        is_usual = is_shaped or bool(writer.decoder.generation_config.do_sample)
        is_sampling = is_usual if options.do_sample is None else options.do_sample
        choice = Choice(0, prompt, count, options, is_sampling, is_chat=False)
        return InferReply(self.name, [choice], len(prompt))

    def compute(self, body: Inference) -> dict[str, Any]:
        if "parameters" in body.model_fields_set:
            raise ApiError("This model does not write text. Remove parameters.", param="parameters")
        with torch.no_grad():
            if isinstance(body.inputs, str):
                outputs = self.forward(**self._encoded(body.inputs))
            else:
                outputs = self.forward(_tensor(body.inputs, body.dtype))
        return {"outputs": _plain(outputs)}

    def _choices(
        self, body: OpenAiBody, prompts: Sequence[Sequence[int]], wanted: int | None
    ) -> list[Choice]:
        writer, is_chat = self.language_model(), isinstance(body, Chat)
        writer.validate_biases(body)
        usual, param = (CHAT_TOKENS, "messages") if is_chat else (COMPLETION_TOKENS, "prompt")
        sized = [(prompt, writer.token_limit(prompt, wanted, usual, param)) for prompt in prompts]
        repeated = (each for each in sized for _ in range(body.n))
        return [Choice(n, *each, body, True, is_chat) for n, each in enumerate(repeated)]

    def _encoded(self, text: str) -> dict[str, Tensor]:
        if self.vocabulary is None:
            raise ApiError("This model takes tensors. Give inputs as an array.", param="inputs")
        tensors, longest = self.vocabulary.tensors(text), self.vocabulary.longest
        if not (length := tensors["input_ids"].numel()):
            raise ApiError("The text is empty. Give at least one token.", param="inputs")
        if length > longest:
            advice = f"The text has {length:,} tokens, and the model reads {longest:,}. Shorten it."
            raise ApiError(advice, code="context_length_exceeded", param="inputs")
        return tensors


def _tensor(values: object, dtype: str) -> Tensor:
    advice = "Give inputs as an array of numbers, whose rows are equally long."
    try:
        array = np.array(values, dtype=np.float64)
    except (ValueError, TypeError, OverflowError):
        raise ApiError(advice, param="inputs") from None
    if not array.ndim or not array.size:
        raise ApiError(advice, param="inputs")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if not (np.isfinite(cast) if cast.dtype.kind == "f" else cast == array).all():
        raise ApiError(f"Some of the inputs do not fit {dtype}. Check dtype.", param="inputs")
    return torch.from_numpy(cast)


def _plain(outputs: object) -> object:
    match outputs:
        case Tensor() if outputs.numel() > MAX_OUTPUT_VALUES:
            message = f"An output has over {MAX_OUTPUT_VALUES:,} values. Send fewer inputs."
            raise ApiError(message, param="inputs")
        case Tensor():
            return outputs.tolist()
        case Mapping():
            return {str(name): _plain(value) for name, value in outputs.items()}
        case list() | tuple():
            return [_plain(value) for value in outputs]
    return outputs if isinstance(outputs, int | float | str) else None
