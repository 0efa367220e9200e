"""Disks that really fill up: a small tmpfs that only one command can see."""

MEBIBYTE = 1 << 20


def on_small_disk(folder, size, command):
    """Wrap `command` so that, for it and its children, `folder` is an empty disk of that size."""
    folder.mkdir(parents=True, exist_ok=True)
    script = f'mount -t tmpfs -o size={size},mode=755 small "$0" && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder), *command]
