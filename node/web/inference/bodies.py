"""Defines the bodies of requests. The names and ranges are OpenAI's."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)

from market.base.text import printable
from node.web.inference.refusals import ApiError

MAX_CHOICES = 16
MAX_MESSAGES = 2048
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024

_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("tools", "functions", "tool_calls"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_tokens else _listed(value)


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Count = Annotated[StrictInt, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, frozen=True)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
        if not first["loc"]:
            raise ApiError(f"The body must be a JSON object. {first['msg']}.")
        # The location of an error in a union includes the member's type, which is left out.
        place = ".".join(str(each) for each in first["loc"] if each not in ("str", "[key]"))
        reason = first["msg"].replace("Input should", "it should")
        raise ApiError(f"{printable(place, 80)}: {reason}.", param=str(first["loc"][0]))

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: object) -> object:
        """Drop null values, and refuse any unknown option that would change the answer."""
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name, value in given.items():
            usual = _NEUTRAL_VALUES.get(name, ())
            is_neutral = any(type(each) is type(value) and each == value for each in usual)
            if not (name in cls.model_fields or name in _IGNORED or is_neutral):
                shown = printable(name, 60)
                near = get_close_matches(shown, cls.model_fields, 1, 0.8)
                fix = f"Did you mean {near[0]}?" if near else "Remove it."
                message = f"This server does not support {shown!r}. {fix}"
                raise ApiError(message, code="unsupported_parameter", param=shown)
        return given


class Sampling(Body):
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[StrictInt, Field(ge=0, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[int, Bias], Field(max_length=MAX_BIASES)] = {}
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = []


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class OpenAiBody(Sampling):
    model: str | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Completion(OpenAiBody):
    prompt: Annotated[
        list[str | Tokens],
        Field(min_length=1, max_length=MAX_CHOICES),
        BeforeValidator(_as_prompts),
    ]
    echo: bool = False


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]
    # Clients send an answer back as they got it.
    name: Any = None
    refusal: Any = None
    annotations: Any = None

    def plain(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class Chat(OpenAiBody):
    messages: Annotated[
        list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    ]
    max_completion_tokens: Count | None = None


class Parameters(Sampling):
    max_new_tokens: Count | None = None
    do_sample: bool | None = None


class Inference(Body):
    inputs: Any
    parameters: Parameters = Parameters()
    dtype: Literal["float32", "float64", "int64", "int32", "uint8", "bool"] = "float32"
