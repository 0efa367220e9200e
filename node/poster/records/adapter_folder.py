"""An output folder of LoRA adapters may keep a base model of its own, laid out as named here."""

import json
from pathlib import Path

CONFIG_FILE = "adapter_config.json"
ADAPTERS_FILE = "adapter_model.safetensors"
BASE_FOLDER = "base"
BASE_PREFIX = f"{BASE_FOLDER}."
"""A worker returns no folders, so the base's files travel under names that start with this."""
OWN_BASE = f"./{BASE_FOLDER}"
"""The adapters' config names this as their base until the output folder is known."""
_BASE_KEY = "base_model_name_or_path"


def place_of(name: str) -> str:
    """Return the path, inside the output folder, of the file that travels as `name`."""
    is_of_base = name.startswith(BASE_PREFIX)
    return f"{BASE_FOLDER}/{name.removeprefix(BASE_PREFIX)}" if is_of_base else name


def with_absolute_base(config: bytes, out: Path) -> bytes:
    """Make `OWN_BASE` absolute in the adapters' config. PEFT would look in the current folder."""
    values = json.loads(config)
    if values[_BASE_KEY] != OWN_BASE:
        return config
    return json.dumps(values | {_BASE_KEY: str(out.absolute() / BASE_FOLDER)}, indent=2).encode()
