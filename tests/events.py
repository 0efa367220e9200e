"""Read a file of TensorBoard's events."""

import struct
from collections import defaultdict

from tensorboardX.proto.event_pb2 import Event


def read_scalars(path):
    """Return each tag's steps and values. A record is a length and data, each with a CRC."""
    data, place, scalars = path.read_bytes(), 0, defaultdict(list)
    while place < len(data):
        (size,) = struct.unpack_from("<Q", data, place)
        event = Event.FromString(data[place + 12 : place + 12 + size])
        for value in event.summary.value:
            scalars[value.tag].append((event.step, value.simple_value))
        place += size + 16
    return dict(scalars)
