"""Prepares a worker for `transformers`, which it imports only once a job needs it."""

import os
import sys

_OPTIONAL = """
    accelerate anyio bitsandbytes cv2 deepspeed flash_attn h2 kernels librosa pandas peft PIL scipy
    sklearn torchao torchaudio torchvision trio triton xielu
"""
"""Some start programs as they load, some swap in other kernels, and all take a miner's memory."""


def hide_optional_libraries() -> None:
    """So that what else is installed changes neither a result nor whether the import succeeds."""
    for name in _OPTIONAL.split():
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # torch's compiler wants a folder as it loads. It never runs, so one that exists will do.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = sys.prefix
