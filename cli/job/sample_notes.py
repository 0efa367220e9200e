"""Makes the fine-tuning templates' sample data: short notes that each mention a date."""

import json
import random
from datetime import date, timedelta

_EXAMPLES = 300
_BEFORE = ("The invoice is due on", "We meet again on", "It was shipped on", "Renew the lease by")
_AFTER = ("", "at the latest", "as we agreed", "unless the office is closed on that day")


def sample_notes(task: str) -> bytes:
    """Return the same JSON Lines each time, in the format of this task."""
    draw = random.Random(0)
    return "".join(json.dumps(_example(task, draw)) + "\n" for _ in range(_EXAMPLES)).encode()


def _example(task: str, draw: random.Random) -> dict[str, object]:
    day = date(2000, 1, 1) + timedelta(draw.randrange(10_000))
    spelt = draw.choice((f"{day.day} {day:%B %Y}", f"{day:%B} {day.day} {day.year}"))
    before, after = draw.choice(_BEFORE).split(), draw.choice(_AFTER).split()
    words = [*before, *spelt.split(), *after]
    question = f"Which date is this? {' '.join(words)}."
    asked = [{"role": "user", "content": question}]
    answered = [{"role": "assistant", "content": day.isoformat()}]
    match task:
        case "chat":
            return {"messages": asked + answered}
        case "preference":
            rejected = [{"role": "assistant", "content": f"{day.month}/{day.day}/{day:%y}"}]
            return {"prompt": asked, "chosen": answered, "rejected": rejected}
        case "seq2seq":
            return {"source": question, "target": day.isoformat()}
    tags = ["O"] * len(before) + ["B-DATE", "I-DATE", "I-DATE"] + ["O"] * len(after)
    return {"tokens": words, "tags": tags}
