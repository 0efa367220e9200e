"""This small server answers as the Hugging Face hub does."""

import hashlib
import json
import mmap
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

TOKEN = "hf_accepted"
NEW, OLD = "a" * 40, "b" * 40
COMMITS = {"main": NEW, "v1": OLD, NEW: NEW, OLD: OLD}


class Hub(BaseHTTPRequestHandler):
    """This hub has `acme/open`, and `acme/gated` for whoever sends `TOKEN`."""

    def do_GET(self):
        self.server.asked.append((self.command, self.path, self.headers["Authorization"]))
        parts = urlsplit(self.path).path.removeprefix("/api/models").split("/")[1:]
        name, (verb, revision, *file) = "/".join(parts[:2]), parts[2:] or ("revision", "main")
        commit, is_known = COMMITS.get(revision), self.headers["Authorization"] == f"Bearer {TOKEN}"
        if name not in ("acme/open", "acme/gated"):
            return self.answer(401, error="RepoNotFound")
        if commit is None:
            return self.answer(404, error="RevisionNotFound")
        if verb == "revision":
            return self.answer(200, json.dumps({"id": name, "sha": commit}).encode())
        if verb == "tree":
            return self.answer(404, error="EntryNotFound") if file else self.answer(200, b"[]")
        if name == "acme/gated" and not is_known:
            return self.answer(403 if self.headers["Authorization"] else 401, error="GatedRepo")
        if not (path := self.server.folder.joinpath(commit, *file)).is_file():
            return self.answer(404, error="EntryNotFound", commit=commit)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as body:
            return self.answer(200, body, commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=None, commit=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        for name, value in (headers | {"X-Error-Code": error, "X-Repo-Commit": commit}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def open_hub(folder, address="127.0.0.1", port=0):
    """Serve `folder`, which has a folder for each commit. The server notes what it is `asked`."""
    with ThreadingHTTPServer((address, port), Hub) as server:
        server.folder, server.asked, server.url = (
            folder,
            [],
            f"http://{address}:{server.server_port}",
        )
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    with open_hub(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])):
        threading.Event().wait()
