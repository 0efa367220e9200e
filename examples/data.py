"""Writes the images and texts that the examples train on into `data`, beside this file.

sudo apt install dataset-fashion-mnist bible-kjv
python data.py [SHARE]      # SHARE, from 0 to 1, writes fewer examples
"""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

DATA = Path(__file__).with_name("data")
FASHION = Path("/usr/share/datasets/fashion-mnist")
CLOTHES = "t-shirt trousers pullover dress coat sandal shirt sneaker bag boot"
BOOKS = {"Ge": "Genesis", "Lev": "Leviticus", "Psa": "Psalms", "Acts": "Acts"}


def read_idx(name: str, header: int, count: int) -> np.ndarray:
    with gzip.open(FASHION / name) as file:
        return np.frombuffer(file.read(header + count), np.uint8, offset=header)


def write_images(folder: Path, source: str, count: int) -> None:
    images = read_idx(f"{source}-images-idx3-ubyte.gz", 16, count * 784).reshape(-1, 28, 28)
    labels = read_idx(f"{source}-labels-idx1-ubyte.gz", 8, count)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (place := folder / CLOTHES.split()[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(place / f"{number}.png")


def read_verses() -> list[tuple[str, str]]:
    """Each verse's book and text."""
    printed = subprocess.check_output(["bible", "-f", "gen1:1-rev22:21"], text=True, timeout=60)
    verses = (line.split(" ", 1) for line in printed.splitlines())
    return [(place.rstrip("0123456789:"), text) for place, text in verses]


def write_texts(name: str, verses: list[tuple[str, str]], labelled: list[tuple[str, str]]) -> None:
    (DATA / f"bible-{name}.txt").write_text("".join(f"{text}\n" for _, text in verses))
    rows = (json.dumps({"verse": text, "book": BOOKS[book]}) for book, text in labelled)
    (DATA / f"verses-{name}.jsonl").write_text("".join(f"{row}\n" for row in rows))
    write_tuning(name, labelled)


def write_tuning(name: str, labelled: list[tuple[str, str]]) -> None:
    """Each fine-tuning task gets the short verses, with answers that follow from them by rule."""
    files: dict[str, list[object]] = {"chats": [], "pairs": [], "punctuation": [], "capitals": []}
    for number, (book, text) in enumerate(each for each in labelled if len(each[1]) < 100):
        asked = [{"role": "user", "content": f"Which book is this from? {text}"}]
        other = [each for each in BOOKS if each != book][number % 3]
        right, wrong = ([{"role": "assistant", "content": f"{BOOKS[b]}."}] for b in (book, other))
        words = re.findall(r"[\w']+", text)
        plain = [word.lower() for word in words]
        tags = [
            "upper" if word.isupper() else "title" if word[0].isupper() else "lower"
            for word in words
        ]
        files["chats"].append({"messages": asked + right})
        files["pairs"].append({"prompt": asked, "chosen": right, "rejected": wrong})
        files["punctuation"].append({"source": " ".join(plain), "target": text})
        files["capitals"].append({"tokens": plain, "tags": tags})
    for kind, rows in files.items():
        (DATA / f"{kind}-{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


share = float(sys.argv[1]) if len(sys.argv) > 1 else 1
write_images(DATA / "clothes-train", "train", int(20_000 * share))
write_images(DATA / "clothes-test", "t10k", int(2_000 * share))
everything = read_verses()[:: round(1 / share)]
chosen = [verse for verse in everything if verse[0] in BOOKS]
write_texts("test", everything[::200], chosen[::30])
write_texts(
    "train",
    [verse for number, verse in enumerate(everything) if number % 200],
    [verse for number, verse in enumerate(chosen) if number % 30],
)
