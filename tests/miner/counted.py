"""`tensorbid`, which at SIGUSR1 counts the objects of our classes that it holds, into COUNTS."""

import gc
import json
import os
import signal
from collections import Counter
from pathlib import Path

from cli.main import main
from market.base.files import write_file
from market.protocol.signing import _typed
from node.net import overlay
from node.net.peers import Peers


def count(*_):
    _typed.cache_clear()
    gc.collect()
    kinds = (type(each) for each in gc.get_objects())
    ours = ("ledger.", "market.", "node.")
    counts = Counter(kind.__name__ for kind in kinds if str(kind.__module__).startswith(ours))
    write_file(Path(os.environ["COUNTS"]), json.dumps(counts).encode())


def keep_no_streams():
    """A kept stream holds its link for half a minute after the peer has gone."""

    async def drop_all(peers):
        peers._idle = {p: [(0, stream) for _, stream in kept] for p, kept in peers._idle.items()}
        await drop(peers)

    drop = Peers._drop_idle_streams
    Peers._drop_idle_streams, overlay._TIDY_SECONDS = drop_all, 0.5


if __name__ == "__main__":
    keep_no_streams()
    signal.signal(signal.SIGUSR1, count)
    main()
