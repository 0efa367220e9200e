"""Runs the installed command as a user would."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil

from tests.forks.client import not_forking

TENSORBID = str(Path(sys.executable).with_name("tensorbid"))
ROOT = Path(__file__).parent.parent
ANSWERS = tomllib.loads((ROOT / "tests" / "frozen" / "answers.toml").read_text())


class Terminal:
    def __init__(self, home, **variables):
        self.env = {**os.environ, "TENSORBID_HOME": str(home), **variables}
        self.env.pop("TENSORBID_DEBUG", None)

    def start(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([TENSORBID, *map(str, arguments)], env=self.env, text=True, **pipes)

    def run(self, *arguments, code=0, typed=""):
        return finish(self.start(*arguments), code, typed)

    def json(self, *arguments, code=0):
        """Also checks that a command which succeeds has kept the keys that programs rely on."""
        answer = json.loads(self.run(*arguments, "--json", code=code).stdout)
        if not code:
            promised = ANSWERS.get(arguments[0]) or ANSWERS[" ".join(arguments[:2])]
            for each in answer if isinstance(answer, list) else [answer]:
                assert set(promised.split()) <= each.keys()
        return answer

    def error(self, *arguments, code):
        """A failing command's message, which must be short."""
        stderr = self.run(*arguments, code=code).stderr
        message = stderr[stderr.index("Error: ") :]
        assert message.count("\n") <= 2, stderr
        assert "Unexpected" not in message
        return message


class TrueTerminal(Terminal):
    """Loads every library anew, in the command and in all that it starts."""

    def start(self, *arguments):
        with not_forking():
            return super().start(*arguments)


def finish(process, code=0, typed=""):
    try:
        stdout, stderr = process.communicate(typed, timeout=200)
    finally:
        process.kill()
    assert process.returncode == code, stderr
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)


def processes_under(folder):
    """Chains, nodes and workers all name their own folder on their command line."""
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if str(folder) in " ".join(p.info["cmdline"] or ())]
