"""Writes the Bible's 1,189 chapters as text files, for the two batch examples.

sudo apt install bible-kjv
python chapters.py FOLDER
"""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

chapters = defaultdict(list)
printed = subprocess.check_output(["bible", "-f", "gen1:1-rev22:21"], text=True, timeout=60)
for line in printed.splitlines():
    place, verse = line.split(" ", 1)
    chapters[place.partition(":")[0]].append(verse)

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for chapter, verses in chapters.items():
    book = chapter.rstrip("0123456789")
    name = f"{book}-{int(chapter.removeprefix(book)):03}.txt"
    (folder / name).write_text("".join(f"{verse}\n" for verse in verses))
