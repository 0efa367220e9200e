"""Load files from the Hugging Face hub or a folder, and say why when that fails."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from market.base.errors import InputError
from market.base.extras import require_extra
from market.base.text import printable
from market.protocol.published import PublishedFile
from node.poster.usercode import user_errors

require_extra("huggingface", "transformers", "A Hugging Face model")
import transformers  # noqa: E402
from huggingface_hub import constants, errors  # noqa: E402

_SIGN_IN = "run `hf auth login`, or set HF_TOKEN to a token of that account"
_PROCESSORS = {
    "tokenizer_config.json": "AutoTokenizer",
    "preprocessor_config.json": "AutoProcessor",
    "processor_config.json": "AutoProcessor",
}


@contextmanager
def loading(name: str, fix: str) -> Iterator[None]:
    """Report a failure to load the model `name`. `fix` is the advice if the hub is not to blame."""
    with user_errors(f"Loading {printable(name)}", fix), quietly():
        try:
            yield
        except (OSError, ValueError) as error:
            if fault := _hub_fault(printable(name), error):
                raise InputError(fault) from None
            raise


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the libraries' reports of new heads and transposed layers, which are expected."""
    logs: Any = transformers.utils.logging
    level, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    if not sys.stderr.isatty():
        logs.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logs.set_verbosity(level)
        if has_bars:
            logs.enable_progress_bar()


def resolve_commit(name: str, revision: str | None) -> str | None:
    """Return the commit that `revision` names, so that every file comes from one version."""
    config = transformers.utils.hub.cached_file(name, "config.json", revision=revision)
    commit = Path(config or "").parent.name
    return commit if re.fullmatch("[0-9a-f]{40}", commit) else revision


def find_file(name: str, file: str) -> str | None:
    """Return the path of one of a model's files, or None if the model has no such file."""
    found: str | None = transformers.utils.hub.cached_file(
        name, file, _raise_exceptions_for_missing_entries=False
    )
    return found


def published_files(name: str, commit: str | None) -> dict[PublishedFile, Path]:
    """Return the files of weights that were downloaded from the hub for a model, if any."""
    if commit is None:
        return {}
    folder, files = (
        Path(transformers.utils.hub.cached_file(name, "config.json", revision=commit) or "").parent,
        {},
    )
    for path in sorted(folder.glob("model*.safetensors")):
        with suppress(ValidationError):
            files[PublishedFile(repository=name, commit=commit, name=path.name)] = path
    return files


def has_processor(name: str) -> bool:
    """Whether the model comes with a tokenizer or a processor."""
    return any(find_file(name, file) for file in _PROCESSORS)


def save_processors(name: str, folder: Path) -> None:
    """Write the tokenizer and the processor that the model comes with, if any."""
    for file, kind in _PROCESSORS.items():
        if find_file(name, file):
            loaded = getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
            loaded.save_pretrained(folder)


def _hub_fault(name: str, error: BaseException | None) -> str | None:
    """Explain the hub's own error, which `transformers` wraps in a general one."""
    hub = printable(constants.ENDPOINT)
    while error is not None:
        match error:
            case errors.GatedRepoError():
                return (
                    f"{name} is a gated model, and this machine has no access to it. "
                    f"Accept its terms at {hub}/{name}, and then {_SIGN_IN}."
                )
            case errors.RevisionNotFoundError():
                return f"{name} has no such branch, tag or commit. Correct or remove `revision`."
            case errors.RepositoryNotFoundError() if "/" in name:
                return (
                    f"There is no folder {name}, and {hub} shows no model of that name. Check the "
                    f"spelling. If the model is private to an account, {_SIGN_IN}."
                )
            case errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
                return f"{name} is not downloaded, and HF_HUB_OFFLINE forbids that. Unset it."
            case errors.LocalEntryNotFoundError():
                return (
                    f"{name} is not downloaded, and {hub} does not serve it now. Check the "
                    "connection and try again, or give a folder that holds the model."
                )
        error = error.__cause__
    return None
