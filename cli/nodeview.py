"""How `node status` reads."""

from typing import TYPE_CHECKING

from cli.output import emit, say
from market.base.amounts import format_amount
from node.operator.status import RigStatus, last_status

if TYPE_CHECKING:
    from market.settings.network import Network
    from node.operator.config import NodeFiles
    from node.operator.report import MorningReport, WorkDone

_FACTS = ("activity", "peer", "arithmetic", "verifiers", "leases")
_AMOUNTS = ("rate", "claimed", "claimable", "claims_at", "slashed", "stake", "bonded")
_DIED = "The node ended without being stopped. Its log may say why. Run it again."
_ALONE = "The node is connected to too few verifiers to get work. Run `tensorbid node doctor`."


def show_status(
    as_json: bool, files: "NodeFiles", network: "Network", address: str, report: "MorningReport"
) -> None:
    last, role = last_status(files.data), files.config.role
    live = last if last and last.process.find() else None
    is_alone = live and role == "miner" and live.verifiers < network.threshold
    own = (live.trouble, is_alone and _ALONE) if live else (last and _DIED,)
    troubles = list(dict.fromkeys(each for each in (*own, *report.troubles) if each))
    warnings = last.warnings if last else ()
    pid = live.process.pid if live else None
    rig = live.rig if live else None
    who = {"role": role, "address": address, "wallet": files.payout(address)}
    doing = {fact: getattr(live, fact) if live else None for fact in _FACTS}
    amounts = dict.fromkeys(_AMOUNTS) | report.amounts | {"rate": live.rate if live else None}
    work = {"last_day": report.last_day, "total": report.total}
    value = {
        **who,
        "running": live is not None,
        "pid": pid,
        **doing,
        "rig": rig and rig.model_dump(),
        **{name: done and _work_value(done) for name, done in work.items()},
        **{name: _digits(amount) for name, amount in amounts.items()},
        "gas": _digits(report.gas),
        "trouble": " ".join(troubles) or None,
        "warnings": warnings,
    }
    money = {name: network.show(amount) for name, amount in amounts.items() if amount is not None}
    if not amounts["slashed"]:
        money.pop("slashed", None)
    if report.gas is not None:
        money["gas"] = format_amount(report.gas, 18)
    lines = {
        **who,
        "running": f"yes, as process {pid}" if live else "no",
        **doing,
        "rig": rig and _rig_line(rig),
        **{name: done and _work_line(done, network) for name, done in work.items()},
        **(money if network.has_chain else {}),
        "trouble": None if troubles else "none",
    }
    emit(as_json, value, lines)
    for heading, items in (("Trouble", troubles), ("Latest warnings", warnings)):
        if items and not as_json:
            say("\n".join((f"\n{heading}:", *(f"  {item}" for item in items))))


def _digits(amount: int | None) -> str | None:
    return None if amount is None else str(amount)


def _rig_line(rig: RigStatus) -> str:
    ranks = f"{rig.ranks} rank{'s' * (rig.ranks != 1)}"
    return f"{ranks}; {rig.shared_tasks} of {rig.tasks} tasks shared"


def _work_value(work: "WorkDone") -> dict[str, object]:
    return {"jobs": work.jobs, "tasks": work.tasks, "earned": str(work.earned)}


def _work_line(work: "WorkDone", network: "Network") -> str:
    jobs, tasks = (
        f"{n} {what}{'s' * (n != 1)}" for n, what in ((work.jobs, "job"), (work.tasks, "task"))
    )
    return f"{jobs}, {tasks}" + f", {network.show(work.earned)} earned" * network.has_chain
