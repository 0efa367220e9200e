"""The `job check` command shows a poster what a job made of its data, and quotes the job."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cli.job.drafting import HandOff, drafted, takes_job
from cli.opening import open_current_network
from cli.options import Json
from cli.output import emit_amounts, note, say_fields, warn
from node.system.home import Home

if TYPE_CHECKING:
    from market.settings.request import Request
    from node.poster.hiring.quote import Quote
    from node.poster.records.prepared import Description
    from node.poster.scheduler import Draft

_SHOWN_NAMES = 20
_NOT_TRAINING = {"task": "custom", "classes": None, "truncated": 0}


@takes_job
def check(request: "Request", hand_off: HandOff = False, as_json: Json = False) -> None:
    """Validate a job, run a little of it here and quote its cost and time, for free."""
    from market.settings.network import Tariff
    from market.settings.request import reword

    home, job = Home.default(), request.job
    tariff = open_current_network() if home.network.exists() else Tariff()
    budget = job.pay.escrow(tariff)
    with drafted(job, tariff, hand_off) as draft:
        quote = draft.quote(tariff, home)
        description = _description_of(draft)
        facts = draft.facts | estimates(quote)
    if as_json:
        # Every kind of job gets the same keys, so that one script can read any answer.
        facts = {"examples": facts.get("inputs"), "parameters": 0} | facts
        facts |= description.model_dump() if description else _NOT_TRAINING
    else:
        facts = {name.replace("train_", "market_"): value for name, value in facts.items()}
        facts = {**_description_fields(description), **facts} if description else facts
    amounts = {"likely_cost": quote.likely_cost, "max_cost": quote.max_cost(budget)}
    fee = {"coordinator_fee": quote.coordinator_fee} if hand_off else {}
    emit_amounts(as_json, tariff, facts, amounts | fee)
    for line in quote.notes():
        warn(reword(line, request.wording))


def estimates(quote: "Quote") -> dict[str, float | None]:
    """Return a quote's times, bytes and gas, under the keys that `--json` gives them."""
    return {
        "train_seconds": round(quote.train_seconds, 1),
        "local_seconds": round(quote.local_seconds, 1),
        "miners_online": quote.miners,
        "upload_bytes": quote.upload_bytes,
        "download_bytes": quote.download_bytes,
        "link_bytes_a_second": quote.link_speed and round(quote.link_speed),
        "gas": quote.gas,
    }


def _description_of(draft: "Draft") -> "Description | None":
    """Return the description of a training job. A batch job has none."""
    from node.poster.training.run import TrainingDraft

    return draft.prepared.description if isinstance(draft, TrainingDraft) else None


def note_description(draft: "Draft") -> None:
    """Print a draft's description to stderr, as `job check` words it."""
    if description := _description_of(draft):
        say_fields(_description_fields(description), note)


def _description_fields(description: "Description") -> dict[str, str]:
    """Format a description for a person. Text from the data is quoted, so it stays on one line."""
    fields: dict[str, str] = {"task": description.task}
    for field, names in (("classes", description.classes), ("features", description.features)):
        if names:
            fields[field] = f"{len(names):,}: {_first_names(names)}"
    if description.left_out:
        fields["left out"] = _by_reason(description.left_out)
    if description.decisions:
        fields["decisions"] = _by_reason(description.decisions)
    fields["held out"] = f"{description.held_out:,} examples, for scoring"
    if description.context:
        fields["context"] = f"{description.context:,} tokens"
        fields["truncated"] = f"{description.truncated:,} examples"
    if description.real_tokens is not None:
        fields["real tokens"] = f"{description.real_tokens:.0%} of those that are paid for"
    for part, text in description.example.items():
        fields[f"example {part}"] = repr(text) if description.context else text
    return fields


def _by_reason(reasons: dict[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    return ", ".join(f"{_first_names(names)} ({reason})" for reason, names in groups.items())


def _first_names(names: Sequence[str]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:_SHOWN_NAMES])
    more = len(names) - _SHOWN_NAMES
    return f"{shown} and {more:,} more" if more > 0 else shown
