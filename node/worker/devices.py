"""Read the names of devices in a config. Nodes import this module, so it loads no kernels."""

import re

_NAME = re.compile(r"cpu(:(avx512|avx2|plain))?|cuda(:[0-9]{1,3})?")


def is_cpu(device: str) -> bool:
    return device.partition(":")[0] == "cpu"


def device_name(text: str) -> str:
    """Return the device that a setting names, or raise `ValueError`. A CPU has no number."""
    if re.fullmatch(r"cpu:[0-9]+", text):
        return "cpu"
    if not _NAME.fullmatch(text):
        raise ValueError(
            f'{text!r:.40} is not a device. Write "cpu", a GPU like "cuda:0", or "cpu:avx2" or '
            '"cpu:plain" for slower kernels'
        )
    return text
