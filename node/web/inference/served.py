"""Turns what a client asks for into the model's work. All of it blocks, so it runs in threads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from market.base.text import printable
from node.web.inference.bodies import MAX_CHOICES, Asking, Chat, Completion, Inference
from node.web.inference.refusals import Refusal
from node.web.inference.replies import ChatReply, Choice, InferReply, Reply
from node.web.inference.vocabulary import Vocabulary

if TYPE_CHECKING:
    from node.web.inference.writer import Writer

COMPLETION_TOKENS = 16
CHAT_TOKENS = 1024
INFER_TOKENS = 128
MAX_OUTPUT_VALUES = 2**22


@dataclass(frozen=True)
class Served:
    name: str
    forward: Callable[..., Any]
    vocabulary: Vocabulary | None
    writer: "Writer | None"

    def validate_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"The model here is {self.name!r}, not {printable(str(name), 80)!r}."
            raise Refusal(message, HTTPStatus.NOT_FOUND, "model_not_found", "model")

    def language_model(self) -> "Writer":
        if self.writer is None:
            raise Refusal("This model does not write text. Use /infer.", param="model")
        return self.writer

    def plan_completion(self, asked: Completion) -> Reply:
        self.validate_name(asked.model)
        if len(asked.prompt) * asked.n > MAX_CHOICES:
            raise Refusal(f"Prompts times n may be {MAX_CHOICES} at most. Ask for less.", param="n")
        vocabulary = self.language_model().vocabulary
        prompts = [vocabulary.encode(p) if isinstance(p, str) else p for p in asked.prompt]
        choices = self._choices(asked, prompts, asked.max_tokens, is_chat=False)
        texts = (p if isinstance(p, str) else vocabulary.decode(p) for p in asked.prompt)
        echoes = [text for text in texts for _ in range(asked.n)] if asked.echo else []
        return Reply(self.name, choices, sum(map(len, prompts)), echoes)

    def plan_chat(self, asked: Chat) -> Reply:
        self.validate_name(asked.model)
        messages = [message.plain() for message in asked.messages]
        prompt = self.language_model().vocabulary.encode_chat(messages)
        wanted = asked.max_completion_tokens or asked.max_tokens
        return ChatReply(
            self.name, self._choices(asked, [prompt], wanted, is_chat=True), len(prompt)
        )

    def plan_inference(self, asked: Inference) -> Reply:
        """It samples only if asked to, or if the model's generation config does."""
        writer, options = self.language_model(), asked.parameters
        if not isinstance(asked.inputs, str):
            raise Refusal("This model continues text. Give inputs as a string.", param="inputs")
        writer.validate_biases(options)
        prompt = writer.vocabulary.encode(asked.inputs)
        count = writer.allowance(prompt, options.max_new_tokens, INFER_TOKENS, "inputs")
        is_shaped = bool(options.model_fields_set & {"temperature", "top_p", "top_k", "min_p"})
        is_usual = is_shaped or bool(writer.decoder.generation_config.do_sample)
        is_sampling = is_usual if options.do_sample is None else options.do_sample
        choice = Choice(0, prompt, count, options, is_sampling, is_chat=False)
        return InferReply(self.name, [choice], len(prompt))

    def compute(self, asked: Inference) -> dict[str, Any]:
        if "parameters" in asked.model_fields_set:
            raise Refusal("This model does not write text. Remove parameters.", param="parameters")
        with torch.no_grad():
            if isinstance(asked.inputs, str):
                outputs = self.forward(**self._encoded(asked.inputs))
            else:
                outputs = self.forward(_tensor(asked.inputs, asked.dtype))
        return {"outputs": _plain(outputs)}

    def _choices(
        self, asked: Asking, prompts: Sequence[Sequence[int]], wanted: int | None, *, is_chat: bool
    ) -> list[Choice]:
        writer = self.language_model()
        writer.validate_biases(asked)
        usual, param = (CHAT_TOKENS, "messages") if is_chat else (COMPLETION_TOKENS, "prompt")
        sized = [(prompt, writer.allowance(prompt, wanted, usual, param)) for prompt in prompts]
        repeated = (each for each in sized for _ in range(asked.n))
        return [Choice(n, *each, asked, True, is_chat) for n, each in enumerate(repeated)]

    def _encoded(self, text: str) -> dict[str, Tensor]:
        if self.vocabulary is None:
            raise Refusal("This model takes tensors. Give inputs as an array.", param="inputs")
        tensors, longest = self.vocabulary.tensors(text), self.vocabulary.longest
        if not (length := tensors["input_ids"].numel()):
            raise Refusal("The text is empty. Give at least one token.", param="inputs")
        if length > longest:
            message = (
                f"The text has {length:,} tokens, and the model reads {longest:,}. Shorten it."
            )
            raise Refusal(message, code="context_length_exceeded", param="inputs")
        return tensors


def _tensor(values: object, dtype: str) -> Tensor:
    advice = "Give inputs as an array of numbers, whose rows are equally long."
    try:
        array = np.array(values, dtype=np.float64)
    except (ValueError, TypeError, OverflowError):
        raise Refusal(advice, param="inputs") from None
    if not array.ndim or not array.size:
        raise Refusal(advice, param="inputs")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if not (np.isfinite(cast) if cast.dtype.kind == "f" else cast == array).all():
        raise Refusal(f"Some of the inputs do not fit {dtype}. Check dtype.", param="inputs")
    return torch.from_numpy(cast)


def _plain(outputs: object) -> object:
    match outputs:
        case Tensor() if outputs.numel() > MAX_OUTPUT_VALUES:
            message = f"An output has over {MAX_OUTPUT_VALUES:,} values. Send fewer inputs."
            raise Refusal(message, param="inputs")
        case Tensor():
            return outputs.tolist()
        case Mapping():
            return {str(name): _plain(value) for name, value in outputs.items()}
        case list() | tuple():
            return [_plain(value) for value in outputs]
    return outputs if isinstance(outputs, int | float | str) else None
