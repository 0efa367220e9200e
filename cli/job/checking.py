"""`job check`."""

from typing import TYPE_CHECKING

from cli.job.describing import description_fields, description_of
from cli.job.drafting import drafted, takes_job
from cli.options import Json
from cli.output import emit_amounts, warn

if TYPE_CHECKING:
    from market.settings.request import Request

_NOT_TRAINING = {"task": "custom", "classes": None, "truncated": 0}


@takes_job
def check(request: "Request", as_json: Json = False) -> None:
    """Validate a job, run a little of it here and quote its cost and time, for free."""
    from market.settings.network import Tariff
    from market.settings.request import reword
    from node.operator.config import load_network
    from node.system.home import Home

    home, job = Home.default(), request.job
    tariff = load_network(home) if home.network.exists() else Tariff()
    budget = job.pay.escrow(tariff)
    with drafted(job, tariff) as draft:
        quote = draft.quote(tariff, home)
        description = description_of(draft)
        facts = draft.facts | {
            "train_seconds": round(quote.train_seconds, 1),
            "local_seconds": round(quote.local_seconds, 1),
            "miners_online": quote.miners,
        }
    if as_json:
        # So that one script can read the answer for any kind of job.
        facts = {"examples": facts.get("inputs"), "parameters": 0} | facts
        facts |= description.model_dump() if description else _NOT_TRAINING
    else:
        facts = {name.replace("train_", "market_"): value for name, value in facts.items()}
        facts = {**description_fields(description), **facts} if description else facts
    most = quote.max_cost(budget)
    emit_amounts(as_json, tariff, facts, {"likely_cost": quote.likely_cost, "max_cost": most})
    for line in quote.notes():
        warn(reword(line, request.wording))
