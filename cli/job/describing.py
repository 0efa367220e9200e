"""Shows a poster what a job made of its data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cli.output import note

if TYPE_CHECKING:
    from node.poster.driver import Draft
    from node.poster.records.prepared import Description

_SHOWN_NAMES = 20


def description_of(draft: "Draft") -> "Description | None":
    """Return the description of a training job. A batch job has none."""
    from node.poster.training.run import TrainingDraft

    return draft.prepared.description if isinstance(draft, TrainingDraft) else None


def note_description(draft: "Draft") -> None:
    """Print a draft's description to stderr, as `job check` words it."""
    if description := description_of(draft):
        fields = description_fields(description)
        width = max(map(len, fields))
        for name, value in fields.items():
            note(f"{name:<{width}}  {value}")


def description_fields(description: "Description") -> dict[str, str]:
    """Word a description for a person. Text from the data is quoted, and so stays on its line."""
    fields: dict[str, str] = {"task": description.task}
    if description.classes:
        fields["classes"] = _names(description.classes)
    if description.features:
        fields["features"] = _names(description.features)
    if description.left_out:
        fields["left out"] = _left_out(description.left_out)
    fields["held out"] = f"{description.held_out:,} examples, for scoring"
    if description.context:
        fields["context"] = f"{description.context:,} tokens"
        fields["truncated"] = f"{description.truncated:,} examples"
    for part, text in description.example.items():
        fields[f"example {part}"] = repr(text) if description.context else text
    return fields


def _names(names: Sequence[str]) -> str:
    return f"{len(names):,}: {_some(names)}"


def _left_out(reasons: dict[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    return ", ".join(f"{_some(names)} ({reason})" for reason, names in groups.items())


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:_SHOWN_NAMES])
    return (
        shown if len(names) <= _SHOWN_NAMES else f"{shown} and {len(names) - _SHOWN_NAMES:,} more"
    )
