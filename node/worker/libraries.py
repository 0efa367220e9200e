"""This module prepares a worker for `transformers`, which it imports only once a job needs it."""

import os
import sys

_OPTIONAL = """
    accelerate anyio bitsandbytes cv2 deepspeed flash_attn h2 kernels librosa pandas peft PIL scipy
    sklearn torchao torchaudio torchvision trio triton xielu
"""
"""Some start programs as they load, some swap in other kernels, and all take a miner's memory."""


def hide_optional_libraries() -> None:
    """Hide optional libraries, so that they can neither change a result nor break an import."""
    for name in _OPTIONAL.split():
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # torch's compiler wants a folder as it loads. It never runs, so one that exists will do.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = sys.prefix
