"""`tensorbid`, which at SIGUSR1 counts the objects of our classes that it holds, into COUNTS."""

import gc
import json
import os
import signal
from collections import Counter
from pathlib import Path

from cli.main import main
from market.files import write_file


def count(*_):
    gc.collect()
    kinds = (type(each) for each in gc.get_objects())
    ours = ("ledger.", "market.", "node.")
    counts = Counter(kind.__name__ for kind in kinds if str(kind.__module__).startswith(ours))
    write_file(Path(os.environ["COUNTS"]), json.dumps(counts).encode())


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, count)
    main()
