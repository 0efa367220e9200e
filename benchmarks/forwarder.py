"""A link with delay and loss between two TUN devices, for kernels that have no netem.

    python benchmarks/forwarder.py DEVICE DEVICE SECONDS LOSS

Each direction gets both. It prints a line once the devices exist, and ends with its input.
"""

import fcntl
import os
import random
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    return device


def forward(one: int, other: int, delay: float, loss: float) -> None:
    across, queue = {one: other, other: one}, deque[tuple[float, int, bytes]]()
    while True:
        wait = max(0, queue[0][0] - time.monotonic()) if queue else None
        for device in select.select([sys.stdin.fileno(), *across], [], [], wait)[0]:
            if device not in across:
                return
            packet = os.read(device, 65_536)
            if random.random() >= loss:
                queue.append((time.monotonic() + delay, across[device], packet))
        while queue and queue[0][0] <= time.monotonic():
            with suppress(OSError):  # The device is not up yet.
                os.write(*queue.popleft()[1:])


if __name__ == "__main__":
    devices = [open_tun(name) for name in sys.argv[1:3]]
    print("ready", flush=True)
    forward(*devices, *map(float, sys.argv[3:5]))
