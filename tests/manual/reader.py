"""Someone who types a page's commands and scripts as they stand, in an empty folder and home."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.commands import ROOT, Terminal
from tests.waiting import wait_for

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES.append(Path(__file__).with_name("released.md"))
SECONDS = 900
_STAYS = re.compile(r"^tensorbid (node run|dashboard|serve)|until Ctrl-C")
_IS_UP = re.compile(r"is running|http://")


def steps(page):
    """Each line of its shell blocks, and each of its Python blocks."""
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.S | re.M):
        if language == "python":
            yield language, block
        else:
            yield from (("sh", line) for line in block.splitlines() if re.match(r"[^#]", line))


class Reader:
    def __init__(self, root):
        self.root, self.folder, self.home = root, root / "work", root / "home"
        self.words = {}
        """What it types in place of a page's placeholders."""
        self.before = ""
        """Code that defines the names which the page's Python takes for granted."""
        self._staying, self._count = [], 0
        self.folder.mkdir(parents=True)

    def do(self, language, text):
        """Returns what it printed. A command that stays is left running until `interrupt`."""
        for placeholder, word in self.words.items():
            text = re.sub(rf"(?<!\w){re.escape(placeholder)}(?!\w)", word, text)
        self._count += 1
        log, stays = self.root / f"{self._count}.log", _STAYS.search(text)
        if language == "python":
            (script := self.folder / f"step_{self._count}.py").write_text(self.before + text)
            text = f"python -u {script}"
        process = self._start(f"exec {text}" if stays else text, log)
        if stays:
            self._staying.append((process, log))
            wait_for(lambda: _IS_UP.search(log.read_text()) or process.poll() is not None, SECONDS)
            assert process.poll() is None, log.read_text()
        else:
            _finish(process, log)
        return log.read_text()

    def sh(self, line):
        return self.do("sh", line)

    def interrupt(self):
        while self._staying:
            process, log = self._staying.pop()
            process.send_signal(signal.SIGINT)
            _finish(process, log)

    def leave(self):
        try:
            self.interrupt()
        finally:
            for process, _ in self._staying:
                process.kill()
            for testnet in self.root.glob("*/testnet"):
                Terminal(testnet.parent).run("testnet", "down")

    def _start(self, line, log):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        with log.open("w") as file:
            process = subprocess.Popen(
                ["bash", "-c", line],
                cwd=self.folder,
                env=Terminal(self.home, PATH=path, COLUMNS="500").env,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
            )
        with process.stdin:
            process.stdin.write(b"y\n")
        return process


def _finish(process, log):
    try:
        code = process.wait(SECONDS)
    finally:
        process.kill()
    assert code == 0, log.read_text()
    assert "Traceback" not in log.read_text(), log.read_text()
