"""Load an output folder's model as a PyTorch module. Its code is run only if the user names it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from market.base.errors import InputError
from market.base.text import read_text
from market.compute.program.tensors import Array, Arrays
from market.compute.training.batches import count_rows
from market.compute.training.columns import MASK
from node.poster.models.builtin import rebuild_builtin
from node.poster.models.model import Model, call_factory
from node.poster.models.objective import Objective
from node.poster.models.predicting import scores_of
from node.poster.records.adapter_folder import CONFIG_FILE
from node.poster.records.model_folder import DESCRIPTION_FILE, MODEL_FILE
from node.poster.records.predictor import PREDICTOR_FILE, LossName
from node.poster.usercode import UserFiles, user_errors
from node.poster.using.predict_folder import Preprocessing, damaged
from node.poster.using.predict_program import LoadedModel, read_model_file

_BATCH_SIZE = 16
_MAX_SOURCE_BYTES = 1 << 20
_PROBLEMS: dict[str | None, LossName] = {
    "regression": "mse",
    "single_label_classification": "cross_entropy",
    "multi_label_classification": "bce",
}


def open_module(
    folder: Path, about: Preprocessing, factory: str | None, files: UserFiles
) -> LoadedModel:
    """Load the model. Any `factory` names the function that builds it, like "model.py:build"."""
    if factory is None and (about.huggingface or (folder / CONFIG_FILE).is_file()):
        return _open_pretrained(folder, about)
    floats = ("uint8",) if factory else ("uint8", "int64")
    return LoadedModel(
        _runner(load_module(folder, factory, files), folder, about, floats), _BATCH_SIZE
    )


def load_module(folder: Path, factory: str | None, files: UserFiles) -> nn.Module:
    """Return the user's module or else the folder's built-in one, with the folder's weights."""
    weights = {key: torch.tensor(array) for key, array in read_model_file(folder).items()}
    module = _build(factory, files) if factory else _builtin(folder)
    try:
        module.load_state_dict(weights, assign=factory is None)
    except RuntimeError as error:
        reason = " ".join(str(error).split()[:60])
        if factory is None:
            raise damaged(folder / MODEL_FILE, reason) from None
        raise InputError(
            f"{factory} does not build the model that {folder} holds. {reason}"
        ) from None
    return module.eval()


def load_pretrained(folder: Path, task: str) -> Any:
    """Return the Hugging Face model, with any adapters merged. `task` ends its Auto class."""
    from node.poster.models.hub import loading

    # isort: split
    import transformers

    if (folder / CONFIG_FILE).is_file():
        from node.poster.models.merging import open_merged

        return open_merged(folder)[0]
    with loading(str(folder), "Copy the whole output folder again."):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        task = "ImageTextToText" if sees and task == "CausalLM" else task
        model, report = getattr(transformers, f"AutoModelFor{task}").from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    if report["missing_keys"]:
        raise damaged(folder / MODEL_FILE, f"it lacks {min(report['missing_keys'])}")
    return model.eval()


def load_processor(folder: Path, kind: str = "AutoTokenizer") -> Any:
    from node.poster.models.hub import loading

    # isort: split
    import transformers

    with loading(str(folder), "Copy the whole output folder again."):
        return getattr(transformers, kind).from_pretrained(folder, trust_remote_code=False)


def _open_pretrained(folder: Path, about: Preprocessing) -> LoadedModel:
    from node.poster.models.processors import NO_TOKEN_LIMIT, PretrainedImages, PretrainedTokenizer

    is_text = MASK in about.columns
    module = load_pretrained(folder, "SequenceClassification" if is_text else "ImageClassification")
    run = _runner(module, folder, about, ("uint8",))
    loss = _PROBLEMS.get(module.config.problem_type)
    if not (is_text or about.layout):
        return LoadedModel(run, _BATCH_SIZE, loss)
    processor = load_processor(folder, "AutoTokenizer" if is_text else "AutoImageProcessor")
    if not is_text:
        return LoadedModel(run, _BATCH_SIZE, loss, resize=PretrainedImages(processor).resize)
    # A job that names its columns has also saved its tokenizer with the length that it cuts at.
    is_saved = about.table.text and processor.model_max_length < NO_TOKEN_LIMIT
    limit = processor.model_max_length if is_saved else about.context
    return LoadedModel(run, _BATCH_SIZE, loss, tokenizer=PretrainedTokenizer(processor, limit))


def _build(factory: str, files: UserFiles) -> nn.Module:
    file, _, name = factory.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError("--model should name a file and a function, like model.py:build.")
    if not Path(file).is_file():
        raise InputError(f"There is no file {file}. Check --model.")
    return call_factory(factory, files)


def _builtin(folder: Path) -> nn.Module:
    source = folder / "model.py"
    module = rebuild_builtin(read_text(source, _MAX_SOURCE_BYTES)) if source.is_file() else None
    if module is None:
        raise InputError(
            f"{folder} has no {PREDICTOR_FILE}, so its model must be built from the code that was "
            "trained. If you trust that code, name its function with --model model.py:build."
        )
    return module


def _runner(
    module: nn.Module, folder: Path, about: Preprocessing, floats: tuple[str, ...]
) -> Callable[[Arrays], Array]:
    names, scaling = [spec.name for spec in about.inputs], None
    if stored := about.normalization:
        try:
            scaling = np.array(stored.mean, np.float32), np.array(stored.std, np.float32)
        except (TypeError, ValueError) as error:
            raise damaged(folder / DESCRIPTION_FILE, error) from None
    objective = Objective(Model(module, floats=floats, scaling=scaling), names).eval()

    def run(inputs: Arrays) -> Array:
        with user_errors("Running the model", "Give the model that was trained."), torch.no_grad():
            output, _ = objective.predict(*(torch.tensor(inputs[name]) for name in names))
        return scores_of(output, count_rows(inputs)).float().numpy()

    return run
