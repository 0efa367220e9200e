"""Read new data as its job read the training data. The labels may be there or not."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from market.base.text import printable
from market.compute.program.tensors import Array, Arrays
from market.compute.training.batches import permutation
from market.compute.training.columns import INPUT, LABEL, MASK
from node.poster.data import has_image_suffix, is_table, open_arrays, open_table
from node.poster.data.arrays import spool_like
from node.poster.data.cells import NumberReader, RowBatch, Table, as_text, is_list
from node.poster.data.classes import class_numbers
from node.poster.data.examples import Reading, Tokenizer
from node.poster.data.faults import DataError, quote, quote_all
from node.poster.data.features import FeatureReader, find_sources
from node.poster.data.files import files_under
from node.poster.data.gaps import LabelledRows
from node.poster.data.images import load_image, square
from node.poster.data.names import matches
from node.poster.data.problems import Problems
from node.poster.data.recipe import Encoder
from node.poster.data.table import checked_batches, read_texts
from node.poster.data.texts import Utf8Bytes
from node.poster.records.model_folder import SPLIT_ORDER
from node.poster.using.predict_folder import Preprocessing
from node.poster.using.predict_program import LoadedModel
from node.poster.using.predict_request import Cell, PredictRequest


@dataclass(frozen=True)
class InputBatch:
    """These are at most one batch of examples."""

    inputs: Arrays
    labels: Array | None = None
    """These are class numbers or quantities, as floats. One that cannot be scored is NaN."""
    places: Mapping[str, Sequence[Cell]] = field(default_factory=dict)
    """These columns say which example a row is, where its order does not."""


def read_rows(request: PredictRequest, trained: LoadedModel, scratch: Path) -> Iterator[InputBatch]:
    """Yield the data in batches that the model takes, or raise `DataError`."""
    path, about = request.data, request.about
    if about.features or MASK in about.columns:
        if path.is_dir():
            raise DataError("This is a folder, and the model was trained on a table. Name one.")
        read = _features if about.features else _texts
        return read(request, trained)
    if about.layout and (path.is_dir() or has_image_suffix(path.name)):
        return _images(path, about, trained)
    return _arrays(path, about, trained, scratch)


def _features(request: PredictRequest, trained: LoadedModel) -> Iterator[InputBatch]:
    about, reading = request.about, request.reading
    recipe, problems = about.ingredients, Problems()
    table, label = _open(request, reading, [each.name for each in recipe])
    last = [] if label is None else [label]
    columns = [i for i, name in enumerate(table.names) if name and i != label]
    first = next(table.batches([*columns, *last]), None) if columns else None
    if first is None:
        raise DataError("The table has no rows of features. Add the examples under its header.")
    sources = find_sources(table, columns, first)
    reader = FeatureReader.following(table, sources, recipe, problems, reading.date_order, label)
    encoder = Encoder(dict(enumerate(recipe)), reader.categories)
    for batch in problems.until_broken(_batches(request, table, [*reader.columns, *last])):
        cells = reader.read(batch)
        labels = None if label is None else _labels(batch, reader.numbers, about)
        for part in _parts(len(cells), trained) if not problems.count else ():
            inputs = {INPUT: encoder.encode(cells[part])}
            yield InputBatch(inputs, _part_of(labels, part), _places(request, batch, part))
    problems.refuse()


def _texts(request: PredictRequest, trained: LoadedModel) -> Iterator[InputBatch]:
    about, reading = request.about, request.reading
    if (name := reading.text or about.table.text) is None:
        raise DataError("The output folder does not say which column is the text. Set [data] text.")
    table, label = _open(request, replace(reading, text=name), [name])
    text, last, problems = _find(table, "text", name), [] if label is None else [label], Problems()
    numbers = NumberReader(table, last, problems)
    for batch in problems.until_broken(_batches(request, table, [text, *last])):
        texts = read_texts(table, text, batch, problems)
        labels = None if label is None else _labels(batch, numbers, about)
        for part in _parts(len(texts), trained) if not problems.count else ():
            inputs = _tokens(texts[part], trained.tokenizer, about.inputs[0].size)
            yield InputBatch(inputs, _part_of(labels, part), _places(request, batch, part))
    problems.refuse()


def _open(request: PredictRequest, reading: Reading, wanted: list[str]) -> tuple[Table, int | None]:
    """Return the table, and its label column if it has one."""
    path, about = request.data, request.about
    label, numbered = reading.label or about.table.label, about.table.numbered_columns
    header = False if numbered and reading.header is None else reading.header
    table = open_table(path, replace(reading, label=label, header=header, wanted=tuple(wanted)))
    if numbered and table.names == tuple(str(number) for number in range(1, numbered)):
        # One column fewer than in training means that the label is left out.
        names = (str(number) for number in range(1, numbered + 1))
        table = replace(table, names=tuple(name for name in names if name != about.table.label))
    if label and (reading.label or request.only_held_out):
        return table, _find(table, "label", label)
    found = matches(label, table.names) if label else []
    return table, next((column for column in found if table.names[column] not in wanted), None)


def _batches(request: PredictRequest, table: Table, columns: list[int]) -> Iterator[RowBatch]:
    """Yield all rows, or those that the job held out. The label is then the last of `columns`."""
    if not request.only_held_out:
        yield from checked_batches(table, columns)
        return
    if not ((split := request.about.split) and split.held_out):
        raise DataError(
            "The job recorded no held-out rows. Give its eval file, without --held-out."
        )
    labelled = LabelledRows(table, columns[-1]).table
    if (count := sum(len(each.rows) for each in labelled.batches(columns[-1:]))) != split.examples:
        raise DataError(
            f"The job had {split.examples:,} rows with a label, and this file has {count:,}. "
            "Give the file that was trained on, or remove --held-out."
        )
    held, start = permutation(count, split.seed, SPLIT_ORDER)[: split.held_out], 0
    for batch in checked_batches(labelled, columns):
        is_held = np.isin(np.arange(start, start := start + len(batch.rows)), held)
        if is_held.any():
            yield RowBatch(batch.rows[is_held], [each.filter(is_held) for each in batch.columns])


def _places(request: PredictRequest, batch: RowBatch, part: slice) -> dict[str, list[Cell]]:
    return {"row": batch.rows[part].tolist()} if request.only_held_out else {}


def _find(table: Table, key: str, name: str) -> int:
    if found := matches(name, table.names):
        return found[0]
    raise DataError(
        f"There is no column {quote(name)}. {table.header} has "
        f"{quote_all([name for name in table.names if name])}.\nName one with [data] {key}."
    )


def _labels(batch: RowBatch, numbers: NumberReader, about: Preprocessing) -> Array:
    if is_list(cells := batch.columns[-1]):
        return np.full(len(cells), np.nan)
    if about.classes is None:
        return numbers.read([cells])[:, 0]
    encoded = as_text(cells).dictionary_encode()
    mark = numbers.mark_for(encoded.dictionary)
    known = class_numbers(encoded.dictionary.to_pylist(), mark, about.classes)
    labels: Array = known[encoded.indices.to_numpy()]
    return labels


def _tokens(texts: list[str], tokenizer: Tokenizer | None, context: int) -> Arrays:
    """Pad the texts on the right. Only a Hugging Face model takes rows of any width."""
    own = tokenizer or Utf8Bytes()
    encoded = own.encode(texts, own.limit or context)
    lengths = np.array([[len(tokens)] for tokens in encoded])
    mask = np.arange(max(lengths.max(), 1) if tokenizer else context) < lengths
    rows = np.full(mask.shape, own.padding, np.int32)
    rows[mask] = [token for tokens in encoded for token in tokens]
    return {INPUT: rows, MASK: mask}


def _images(path: Path, about: Preprocessing, trained: LoadedModel) -> Iterator[InputBatch]:
    folder, found = (path, files_under(path)) if path.is_dir() else (path.parent, [(path.name,)])
    if not (files := [parts for parts in found if has_image_suffix(parts[-1])]):
        raise DataError("This folder holds no images. Name one that does.")
    resize = trained.resize or partial(square, size=(1, *about.inputs[0].shape)[-1])
    folders = [parts[0] if len(parts) > 1 else "" for parts in files]
    labels = class_numbers(folders, ".", about.classes or ())
    for part in _parts(len(files), trained):
        images = [load_image(folder, parts, resize) for parts in files[part]]
        names = ["/".join(parts) for parts in files[part]]
        for name, image in zip(names, images, strict=True):
            if image.shape != about.inputs[0].shape:
                raise DataError(
                    f"{quote(name)} is resized to {image.shape}, and the model takes "
                    f"{about.inputs[0].shape}. Crop it like the training images."
                )
        yield InputBatch(
            {INPUT: np.stack(images)}, labels[part] if any(folders) else None, {"file": names}
        )


def _arrays(
    path: Path, about: Preprocessing, trained: LoadedModel, scratch: Path
) -> Iterator[InputBatch]:
    stored = None if path.is_dir() or is_table(path) else open_arrays(path, about.inputs, scratch)
    if stored is None:
        names = ", ".join(f"{spec.name.removeprefix('x.')}=..." for spec in about.inputs)
        images = "a folder of images, or " if about.layout else ""
        raise DataError(
            f"The model takes arrays. Give {images}a file from "
            f"numpy.savez(path, {printable(names)})."
        )
    for block in spool_like(stored, about.specs, about.classes, scratch).blocks():
        labels = block.pop(LABEL, None)
        for part in _parts(len(next(iter(block.values()))), trained):
            yield InputBatch(
                {name: array[part] for name, array in block.items()}, _part_of(labels, part)
            )


def _parts(count: int, trained: LoadedModel) -> Iterator[slice]:
    size = trained.batch_size
    return (slice(start, start + size) for start in range(0, count, size))


def _part_of(labels: Array | None, part: slice) -> Array | None:
    return None if labels is None else labels[part]
