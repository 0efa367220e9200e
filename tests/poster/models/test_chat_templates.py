"""Only what the assistant writes is scored, whatever the template puts around it."""

from itertools import groupby

import pytest

from node.poster.data.conversations import read_answered, read_question
from node.poster.data.examples import Reading
from node.poster.data.faults import DataError
from node.poster.data.objects import open_objects
from node.poster.models.tuning.templates import ChatEncoder
from tests.pretrained import CHATML, END, byte_tokenizer

pytestmark = pytest.mark.slow
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
TOOLS = CHATML.replace(
    "{{ message.content }}",
    "{{ message.content }}{% for call in message.tool_calls or [] %}"
    "<call>{{ call.function | tojson }}</call>{% endfor %}",
)
THINKING = CHATML.replace(
    "{{ message.content }}",
    "{% if loop.last and message.role == 'assistant' %}<think></think>{% endif %}"
    "{{ message.content }}",
)


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def scored_spans(template, **fields):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    found = ChatEncoder(tokenizer).encode(read_answered(fields))
    runs = groupby(zip(found.tokens.tolist(), found.is_scored, strict=True), lambda each: each[1])
    return [tokenizer.decode([token for token, _ in run]) for is_scored, run in runs if is_scored]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, ["Yes<|im_end|>", "é No<|im_end|>"]),
        (BRACKETS, [f"Yes {END}", f"é No {END}"]),
        (THINKING, ["Yes<|im_end|>", "<think></think>é No<|im_end|>"]),
        (None, [f"Yes{END}", f"é No{END}"]),
    ],
)
def test_each_answer_is_scored_with_its_end_though_the_user_says_the_same(template, expected):
    messages = turns("Yes", "Yes", "é No", "é No")
    assert scored_spans(template, messages=messages, system="Say Yes") == expected


def test_a_tool_call_is_scored_and_the_tools_reply_is_not():
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        *turns("Add."),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "It is 2."},
    ]
    assert scored_spans(TOOLS, messages=messages) == [
        '<call>{"name": "add", "arguments": {"a": 1}}</call><|im_end|>',
        "It is 2.<|im_end|>",
    ]


def test_a_prompts_answers_and_those_of_no_weight_are_not_scored():
    asked, answer = turns("a", "b", "c"), turns("c", "d")[1:]
    assert scored_spans(CHATML, prompt=asked, completion=answer) == ["d<|im_end|>"]
    asked[1]["weight"] = 0
    assert scored_spans(CHATML, messages=asked + answer) == ["d<|im_end|>"]


def test_a_plain_completion_has_no_template():
    assert scored_spans(CHATML, prompt="The sky is", completion=" blue.") == [f" blue.{END}"]


def test_a_template_that_drops_a_role_is_refused():
    template = CHATML.replace("in messages", "in messages if message.role != 'system'")
    with pytest.raises(DataError, match="leaves out messages of the role 'system'"):
        scored_spans(template, messages=turns("a", "b"), system="Be brief")


@pytest.mark.parametrize("text", ["Question;Answer\nSo, why?;Well, so.\n", 'prompt\n"So, why?"\n'])
def test_commas_in_the_texts_do_not_hide_a_tables_header(tmp_path, text):
    (path := tmp_path / "t.csv").write_text(text + 3 * text.partition("\n")[2])
    asked = [read_question(row, is_plain=False)[0] for _, row in open_objects(path, Reading())[1]]
    assert [each.messages[0]["content"] for each in asked] == ["So, why?"] * 4
