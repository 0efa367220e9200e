"""Have a Hugging Face model answer prompts or tag words, and score it on any given answers."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn import functional

from market.base.errors import InputError
from market.compute.training.columns import IGNORED_LABEL
from market.compute.training.metrics import Tally
from market.compute.training.programs import HITS, LOSS, PREDICTED
from node.poster.data.conversations import read_question
from node.poster.data.faults import DataError
from node.poster.data.files import each_line
from node.poster.data.objects import Fields, convert_all, holds_objects, open_objects, renamed
from node.poster.models.hub import quietly
from node.poster.models.tuning.tasks import read_words, source_and_target
from node.poster.models.tuning.templates import ChatEncoder
from node.poster.usercode import user_errors
from node.poster.using.predict_modules import load_pretrained, load_processor
from node.poster.using.predict_request import Evaluation, PredictRequest, WriteRow

T = TypeVar("T")


def write_answers(request: PredictRequest, write: WriteRow) -> Evaluation:
    """Write the likeliest token at each step, so that the same prompt gets the same answer."""
    about = request.about
    if not about.huggingface:
        raise InputError(
            f"{request.folder} holds a language model with no tokenizer to read a prompt with. "
            "Load its model.safetensors into the module, and call that."
        )
    tokenizer, has_encoder = load_processor(request.folder), about.task == "seq2seq"
    is_plain = about.task_name == "language-model" or about.plain_prompts

    def ask(fields: Fields) -> tuple[list[int], str | None]:
        question, answer = read_question(fields, is_plain=is_plain)
        if has_encoder:
            source = source_and_target(question)[0]
            return tokenizer.encode(source, truncation=True, max_length=about.context), answer
        if len(tokens := encoder.prompt(question)) >= (about.token_limit or len(tokens) + 1):
            raise DataError(f"The model reads under {about.token_limit:,} tokens. Cut the prompt.")
        return tokens, answer

    encoder = ChatEncoder(tokenizer)
    examples = _read(request, ("prompt" if is_plain else "instruction", "output"), ask)
    model, right = load_pretrained(request.folder, "Seq2SeqLM" if has_encoder else "CausalLM"), []
    write(["prediction"])
    for tokens, answer in examples:
        start = 0 if has_encoder else len(tokens)
        most = min(request.max_tokens, (about.token_limit or start + request.max_tokens) - start)
        written = _generate(model, tokens, most)[start:]
        text = tokenizer.decode(written, skip_special_tokens=has_encoder)
        write([text if is_plain else text.strip()])
        right += [] if answer is None else [text.strip() == answer.strip()]
    return Evaluation(len(right), {"exact_match": sum(right) / len(right)} if right else {})


def _generate(model: Any, prompt: list[int], most: int) -> list[int]:
    """Return the model's whole sequence, without the token that ended it."""
    tokens = torch.tensor([prompt])
    with user_errors("Running the model", "Give the model that was trained."), quietly():
        options = {"do_sample": False, "num_beams": 1, "max_new_tokens": most}
        found = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    written: list[int] = found[0].tolist()
    has_stopped = written[-1] in np.ravel(model.generation_config.eos_token_id)
    return written[:-1] if has_stopped else written


def write_tags(request: PredictRequest, write: WriteRow) -> Evaluation:
    """Give each word the tag of its first token. A word that the job would cut gets "?"."""
    classes, tokenizer = request.about.classes or (), load_processor(request.folder)
    examples = _read(request, ("tokens", "tags"), read_words)
    model = load_pretrained(request.folder, "TokenClassification")
    numbers, tally = (
        {tag: n for n, tag in enumerate(classes)},
        Tally("tags", classes, IGNORED_LABEL),
    )
    width, scored = max(len(words) for words, _ in examples), 0
    write(["words", "prediction"])
    for words, tags in examples:
        places, logits = _scores_of_words(model, tokenizer, words)
        found = dict(zip(places, logits.argmax(1).tolist(), strict=True))
        named = [classes[found[place]] if place in found else "?" for place in range(len(words))]
        write([words, named])
        true, predicted = np.full((2, 1, width), IGNORED_LABEL)
        if tags:
            true[0, places] = [numbers.get(tags[place], IGNORED_LABEL) for place in places]
        predicted[0, places] = list(found.values())
        if count := int((true != IGNORED_LABEL).sum()):
            loss = functional.cross_entropy(logits, torch.tensor(true[0, places])).numpy()
            hits = np.array([((true == predicted) & (true != IGNORED_LABEL)).sum(), count])
            tally.add({LOSS: loss, HITS: hits, PREDICTED: predicted}, true, count)
            scored += 1
    return Evaluation(scored, tally.metrics() if scored else {})


def _scores_of_words(model: Any, tokenizer: Any, words: list[str]) -> tuple[list[int], Any]:
    """Return the numbers of the words that have a token, and their first tokens' logits."""
    encoded = tokenizer(words, is_split_into_words=True, truncation=True, return_tensors="pt")
    owners = reversed(list(enumerate(encoded.word_ids())))
    firsts = {word: token for token, word in owners if word is not None}
    with user_errors("Running the model", "Give the model that was trained."), torch.no_grad():
        return list(firsts), model(**encoded).logits[0, list(firsts.values())]


def _read(
    request: PredictRequest, keys: tuple[str, str], convert: Callable[[Fields], T]
) -> list[T]:
    """Convert every example before the model runs. A plain text file has one in each line."""
    path, reading, table = request.data, request.reading, request.about.table
    if path.is_dir():
        raise DataError("This is a folder. Name a file of examples.")
    objects: Iterator[tuple[str, Fields]]
    if holds_objects(path, reading):
        names = reading.text or table.text, reading.label or table.label
        objects = renamed(open_objects(path, reading)[1], names, keys, ())
    else:
        lines = enumerate(each_line(path, reading.encoding), 1)
        objects = ((f"Line {n}", {keys[0]: line.strip()}) for n, line in lines if line.strip())
    if not (examples := list(convert_all(objects, convert))):
        raise DataError("The file holds no examples. Add some.")
    return examples
