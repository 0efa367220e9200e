"""Headless Chromium, driven over its DevTools protocol."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from itertools import count

from websockets.sync.client import connect

from tests.waiting import wait_for

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    *("--disable-dev-shm-usage", "--disable-extensions", "--disable-software-rasterizer"),
    *("--no-startup-window", "--renderer-process-limit=1", "--remote-debugging-port=0"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_ANSWER_SECONDS = 60


class Browser:
    """One tab. It notes every request that the page makes, and every error that it logs."""

    def __init__(self, socket):
        self.requests, self.errors = [], []
        self._socket, self._ids, self._session = socket, count(), {}
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params}
        self._socket.send(json.dumps(request | self._session))
        while (message := json.loads(self._socket.recv(_ANSWER_SECONDS))).get("id") != request[
            "id"
        ]:
            self._note(message["method"], message["params"])
        assert "error" not in message, message
        return message["result"]

    def evaluate(self, script):
        options = {"returnByValue": True, "awaitPromise": True}
        outcome = self.call("Runtime.evaluate", expression=script, **options)
        assert "exceptionDetails" not in outcome, outcome
        return outcome["result"].get("value")

    def visit(self, url, heading):
        self.call("Page.navigate", url=url)
        self.wait_for_text("h1", heading)

    def texts(self, selector):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.map((each) => each.textContent)")

    def wait_for_text(self, selector, text):
        try:
            wait_for(lambda: any(text in each for each in self.texts(selector)), _ANSWER_SECONDS)
        except AssertionError:
            raise AssertionError((selector, text, self.texts("body"), self.errors)) from None

    def press_enter(self, selector, typed=None):
        element = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{element}.focus(); {element}.select?.()")
        if typed is not None:
            self.call("Input.insertText", text=typed)
        key = {"key": "Enter", "windowsVirtualKeyCode": 13}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r", **key)
        self.call("Input.dispatchKeyEvent", type="keyUp", **key)

    def resize(self, width, height):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)

    def fits(self):
        """Return whether the page and each of its tables can be read without scrolling sideways."""
        found = "[document.documentElement, ...document.querySelectorAll('.scroller')]"
        return self.evaluate(f"{found}.every((each) => each.scrollWidth <= each.clientWidth)")

    def _note(self, event, details):
        if event == "Network.requestWillBeSent":
            self.requests.append(details["request"]["url"])
        elif event == "Runtime.exceptionThrown":
            self.errors.append(details["exceptionDetails"])
        elif event == "Log.entryAdded" and details["entry"]["source"] != "network":
            self.errors.append(details["entry"]["text"])


@contextmanager
def open_browser(profile):
    program = shutil.which("chromium")
    assert program, "These tests need Chromium. On Debian: sudo apt-get install chromium"
    # Chromium's own sandbox refuses to run as root.
    unsandboxed = ["--no-sandbox"] * (os.geteuid() == 0)
    command = [program, *_FLAGS, *unsandboxed, f"--user-data-dir={profile}"]
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **silent) as process:
        try:
            announced = profile / "DevToolsActivePort"
            wait_for(lambda: announced.exists() and len(announced.read_text().split()) == 2)
            port, path = announced.read_text().split()
            unlimited = {"max_size": None, "max_queue": None, "ping_interval": None}
            with connect(f"ws://127.0.0.1:{port}{path}", proxy=None, **unlimited) as socket:
                yield Browser(socket)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
