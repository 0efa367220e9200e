"""Runs the commands and scripts in the docs: `make test-docs`.

python -m tests.manual [readme mining ...]
"""

import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.commands import ROOT, processes_under
from tests.manual import pages
from tests.manual.reader import PAGES, Reader, steps
from tests.waiting import wait_for


def name_of(page):
    return "examples" if page.parent == ROOT / "examples" else page.stem.lower().replace("-", "_")


def follow(page, reader):
    afterwards = getattr(pages, name_of(page))(reader) or {}
    for language, text in steps(page):
        title, start = text.partition("\n")[0][:70], time.monotonic()
        if reasons := [why for each, why in pages.LEFT_OUT.items() if text.startswith(each)]:
            print(f"  {title:70}  left out: {reasons[0]}")
            continue
        said = reader.do(language, text)
        print(f"  {title:70}  {time.monotonic() - start:.0f} s", flush=True)
        for each in filter(text.startswith, afterwards):
            afterwards[each](said)


def main():
    # Started in the background, its commands would inherit a shell's deafness to Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    root = Path(tempfile.mkdtemp(prefix="manual-"))
    print(f"Logs are in {root}, which is kept if the run fails.")
    named = {name_of(page): page for page in PAGES if any(steps(page))}
    failed = []
    for name in sys.argv[1:] or named:
        print(named[name].relative_to(ROOT), flush=True)
        reader = Reader(root / name)
        try:
            follow(named[name], reader)
        except AssertionError as error:
            print(error, flush=True)
            failed.append(name)
        finally:
            reader.leave()
        wait_for(lambda: not processes_under(root))
    if failed:
        sys.exit(f"These pages failed: {' '.join(failed)}")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
