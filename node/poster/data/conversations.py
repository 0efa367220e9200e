"""Recognises the usual formats of chats, instructions and preferences, and gives them one shape."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from node.poster.data.faults import DataError, quote, quote_all
from node.poster.data.names import fold
from node.poster.data.objects import Fields

Message = dict[str, Any]

_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question", "source", "input")
_ANSWERS = ("completion", "output", "response", "answer", "target")
_BESIDE = ("system", "history", "tools", "input", "context")
_CONTENTS = ("content", "value")
_PAIR = ("chosen", "rejected")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_MOST_MESSAGES = 1000
_NO_ANSWER = "?"
FORMATS = '"messages", "conversations", "prompt" and "completion", or "instruction" and "output"'


@dataclass(frozen=True)
class Dialogue:
    messages: Sequence[Message]
    scored: Sequence[int]
    """The model learns to write these messages."""
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Completion:
    """This is plain text that goes on from a prompt, with no chat template."""

    prompt: str
    completion: str


Answered = Dialogue | Completion


def has_pair(fields: Fields) -> bool:
    return all(key in fields for key in _PAIR)


def has_answer(fields: Fields) -> bool:
    return bool(_first(fields, _CHATS) or (_first(fields, _QUESTIONS) and _first(fields, _ANSWERS)))


def used_keys(fields: Fields) -> set[str]:
    """Return the keys that an example's format gives a meaning."""
    answer = _PAIR if has_pair(fields) else (_first(fields, _ANSWERS),)
    if chat := _first(fields, _CHATS):
        return {chat, "system", "tools", *(_PAIR if has_pair(fields) else ())}
    return {_first(fields, _QUESTIONS), *answer, *_BESIDE}


def read_answered(fields: Fields) -> Answered:
    if key := _first(fields, _CHATS):
        return _dialogue(fields, [], _messages(fields[key], "user"))
    if not (_first(fields, _QUESTIONS) and (key := _first(fields, _ANSWERS))):
        raise DataError(
            f"This example has only {quote_all(sorted(fields)) or 'empty values'}, so a prompt or "
            f"its answer is missing. Give each example {FORMATS}, or remove it."
        )
    return _answered(fields, fields[key], is_plain=key == "completion")


def read_question(fields: Fields, *, is_plain: bool) -> tuple[Answered, str | None]:
    """Return an example whose last answer is to be written, and the one that the file gives.

    An example with no answer gets a stand-in. With `is_plain`, a lone prompt is no chat.
    """
    if has_pair(fields):
        example = read_pair(fields)[0]
    elif key := _first(fields, _CHATS):
        messages = _messages(fields[key], "user")
        if is_open := messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": _NO_ANSWER})
        example = _dialogue(fields, messages[:-1], [messages[-1] | {"weight": 1}])
        return example, None if is_open else messages[-1]["content"]
    elif _first(fields, _QUESTIONS):
        if not (key := _first(fields, _ANSWERS)):
            return _answered(fields, _NO_ANSWER, is_plain=is_plain), None
        example = _answered(fields, fields[key], is_plain=is_plain or key == "completion")
    else:
        raise DataError(
            f"This example has only {quote_all(sorted(fields)) or 'empty values'}. Give each a "
            '"prompt" or "messages", or name the prompts\' column with [data] text.'
        )
    if isinstance(example, Completion):
        return example, example.completion
    return example, example.messages[example.scored[-1]]["content"]


def read_pair(fields: Fields) -> tuple[Answered, Answered]:
    """Return the chosen and the rejected answer, each after the prompt that they share."""
    if not has_pair(fields):
        raise DataError('A preference needs both "chosen" and "rejected". Add them, or remove it.')
    chosen, rejected = (_parsed(fields[key]) for key in _PAIR)
    if isinstance(chosen, list) and isinstance(rejected, list):
        whole = [_messages(each, "assistant") for each in (chosen, rejected)]
        if whole[0][0]["role"] != "assistant":  # Each side repeats the prompt.
            pairs = enumerate(zip(*whole, strict=False))
            shared = next((n for n, (a, b) in pairs if a != b), min(map(len, whole)) - 1)
            first, second = (_dialogue(fields, each[:shared], each[shared:]) for each in whole)
            return first, second
    if _first(fields, (*_CHATS, *_QUESTIONS)):
        return _answered(fields, chosen, is_plain=True), _answered(fields, rejected, is_plain=True)
    chosen, rejected = _text(chosen), _text(rejected)
    prompt = commonprefix([chosen, rejected]).rstrip(" ")  # noqa: RUF071 - these are not paths
    return Completion(prompt, chosen[len(prompt) :]), Completion(prompt, rejected[len(prompt) :])


def _answered(fields: Fields, answer: object, *, is_plain: bool) -> Answered:
    key = _first(fields, (*_CHATS, *_QUESTIONS))
    prompt, answer = _parsed(fields[key]), _parsed(answer)
    is_text = not any(isinstance(each, list | dict) for each in (prompt, answer))
    if is_text and is_plain and key == "prompt" and fields.keys().isdisjoint(_BESIDE):
        return Completion(_text(prompt), _text(answer))
    if not isinstance(prompt, list):
        more = (fields[name] for name in ("input", "context") if name in fields and name != key)
        prompt = "\n\n".join(map(_text, (prompt, *more)))
    earlier: list[Message] = []
    for turn in _list(fields.get("history", []), "history"):
        if not (isinstance(turn, list) and len(turn) == 2):
            raise DataError('Each turn in "history" must be a question and its answer. Mend it.')
        earlier += _messages(_text(turn[0]), "user") + _messages(_text(turn[1]), "assistant")
    return _dialogue(fields, earlier + _messages(prompt, "user"), _messages(answer, "assistant"))


def _dialogue(fields: Fields, prompt: list[Message], rest: list[Message]) -> Dialogue:
    """Score the assistant's messages in `rest`, but for those with a weight of 0."""
    messages = prompt + rest
    if "system" in fields and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _text(fields["system"])}, *messages]
    if len(messages) > _MOST_MESSAGES:
        raise DataError(f"This chat is over the limit of {_MOST_MESSAGES:,} messages. Split it.")
    scored = [
        number
        for number in range(len(messages) - len(rest), len(messages))
        if messages[number]["role"] == "assistant" and messages[number].get("weight") != 0
    ]
    if not scored:
        raise DataError("No message is the assistant's, so nothing can be learnt. Add its answer.")
    tools = _without_nulls(_list(fields.get("tools", []), "tools"))
    return Dialogue(messages, scored, tools or None)


def _messages(value: object, role: str) -> list[Message]:
    """Read a list of messages, one message, or the text of one that has this `role`."""
    value = _parsed(value)
    if not isinstance(value, list | dict):
        return [{"role": role, "content": _text(value)}]
    if not value:
        raise DataError("A list of messages is empty. Add them, or remove the example.")
    return [_message(each) for each in (value if isinstance(value, list) else [value])]


def _message(given: object) -> Message:
    fields = {fold(k): v for k, v in given.items()} if isinstance(given, dict) else {}
    speaker = fields.get("role") or fields.get("from")
    if not isinstance(speaker, str):
        raise DataError('Write each message like {"role": "user", "content": "Hello."}.')
    if (speaker := speaker.strip().lower()) not in _ROLES:
        raise DataError(
            f"The role {quote(speaker)} is unknown. Use system, user, assistant or tool."
        )
    content = next((fields[k] for k in _CONTENTS if fields.get(k) is not None), "")
    calls = _list(fields.get("tool calls") or [], "tool_calls")
    if speaker == "function_call":
        content, calls = "", [_json(content, "A function call")]
    others = fields.keys() - {"role", "from", "content", "value", "tool calls"}
    message = {key.replace(" ", "_"): fields[key] for key in others if fields[key] is not None}
    message |= {"role": _ROLES[speaker], "content": _content(content)}
    # A tool may reply nothing, and an empty system message switches a template's own one off.
    may_be_empty = message["role"] not in ("user", "assistant") and fields.keys() & _CONTENTS
    if not (message["content"].strip() or calls or may_be_empty):
        raise DataError(f'A message of the {message["role"]} has no "content". Add that.')
    return message | {"tool_calls": list(map(_call, calls))} if calls else message


def _content(content: object) -> str:
    if not isinstance(content, list):
        return _text(content)
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise DataError("A message has an image or a sound, and only text trains. Remove that.")
    return "".join(map(_text, texts))


def _call(call: object) -> Message:
    """OpenAI's files hold the arguments as JSON text, and chat templates expect them parsed."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and function.get("name")):
        raise DataError('Write each tool call like {"function": {"name": "f", "arguments": {}}}.')
    arguments = _json(function.get("arguments") or {}, "The text of a tool call's arguments")
    named = {"id": call["id"]} if call.get("id") else {}
    called = {"name": _text(function["name"]), "arguments": arguments}
    return {**named, "type": "function", "function": called}


def _first(fields: Fields, keys: Sequence[str]) -> str:
    return next((key for key in keys if key in fields), "")


def _text(value: object) -> str:
    if isinstance(value, list | dict | bytes):
        raise DataError("A text is a nested or binary value. Write it as a string.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _parsed(value: object) -> object:
    """Return the messages that a table's cell holds as JSON, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            found = json.loads(value)
        except (ValueError, RecursionError):
            return value
        if found and all(isinstance(each, dict) and {"role", "from"} & {*each} for each in found):
            return found
    return value


def _json(value: object, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise DataError(f"{what} is not valid JSON. Mend it.") from None


def _list(value: object, key: str) -> list[Any]:
    if not isinstance(found := _json(value, f'"{key}"'), list):
        raise DataError(f'"{key}" is not a list. Mend it.')
    return found


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all of them, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
