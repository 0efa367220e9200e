"""The ranks of a Horovod script know each other by a shared secret."""

import os
import secrets
from contextlib import suppress

from market.base.errors import InputError
from market.base.files import PRIVATE_FILE, write_file, writing
from node.system.home import Home

SECRET_VARIABLE = "TENSORBID_RIG_SECRET"
SECRET_ADVICE = (
    f"Give every host the same {SECRET_VARIABLE}, such as what `openssl rand -hex 32` prints, or "
    "start the script with `tensorbid rig`."
)
_LEAST_CHARACTERS = 16


def new_secret() -> str:
    return secrets.token_hex(32)


def load_secret() -> bytes:
    """Return the secret that `tensorbid rig` or the user set, or else this user's own."""
    if (secret := os.environ.get(SECRET_VARIABLE)) is None:
        return _own_secret()
    if len(secret) < _LEAST_CHARACTERS:
        raise InputError(f"The ranks' secret needs {_LEAST_CHARACTERS} characters. {SECRET_ADVICE}")
    return os.fsencode(secret)


def _own_secret() -> bytes:
    """Read or make the user's secret. If ranks race, one wins: a link cannot replace a file."""
    path = Home.default().root / "rig.key"
    with writing(path):
        if not path.exists():
            draft = path.with_name(f".part-{secrets.token_hex(8)}")
            write_file(draft, new_secret().encode(), mode=PRIVATE_FILE)
            with suppress(FileExistsError):
                path.hardlink_to(draft)
            draft.unlink()
        secret = path.read_bytes()
    if len(secret) < _LEAST_CHARACTERS:
        raise InputError(f"{path} is cut short. Delete it, and a new one will be made.")
    return secret
