"""Prints the output of `node status`."""

from dataclasses import asdict

from cli.output import emit, say
from market.base.amounts import format_amount
from market.settings.network import Network
from node.operator.config import NodeFiles
from node.operator.report import NodeReport, WorkDone
from node.operator.status import RigStatus, last_status

_FACTS = ("activity", "peer", "arithmetic", "verifiers", "leases")
_AMOUNTS = ("rate", "claimed", "claimable", "pending", "claims_at", "slashed", "stake", "bonded")
_DIED = "The node ended without being stopped. Its log may say why. Run it again."
_ISOLATED = "The node is connected to too few verifiers to get work. Run `tensorbid node doctor`."


def show_status(
    as_json: bool, files: NodeFiles, network: Network, address: str, report: NodeReport
) -> None:
    last, role = last_status(files.data), files.config.role
    live = last if last and last.process.find() else None
    is_isolated = live and role == "miner" and live.verifiers < network.threshold
    own = (live.trouble, is_isolated and _ISOLATED) if live else (last and _DIED,)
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
        "standing": report.standing and report.standing.text,
        "may_stop": report.standing and report.standing.may_stop,
        "rig": rig and rig.model_dump(),
        **{name: w and {**asdict(w), "earned": str(w.earned)} for name, w in work.items()},
        **{name: _digits(amount) for name, amount in amounts.items()},
        "gas": _digits(report.gas),
        "trouble": " ".join(troubles) or None,
        "warnings": warnings,
    }
    money = {name: network.show(amount) for name, amount in amounts.items() if amount is not None}
    for name in ("pending", "slashed"):
        if not amounts[name]:
            money.pop(name, None)
    if report.gas is not None:
        money["gas"] = format_amount(report.gas, 18)
    lines = {
        **who,
        "running": f"yes, as process {pid}" if live else "no",
        **doing,
        "standing": report.standing and report.standing.text,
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
    return f"{_counted(rig.ranks, 'rank')}; {rig.shared_tasks} of {rig.tasks} tasks shared"


def _work_line(work: WorkDone, network: Network) -> str:
    earned = f", {network.show(work.earned)} earned" if network.has_chain else ""
    return f"{_counted(work.jobs, 'job')}, {_counted(work.tasks, 'task')}{earned}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
