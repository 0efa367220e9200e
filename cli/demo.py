from cli.options import Json
from cli.output import note


def demo(as_json: Json = False) -> None:
    """Train on a throwaway testnet with one cheating miner, settle, claim and report."""
    from cli.jobview import emit_summary, live_view
    from node.system.home import Home
    from node.testnet.demo import run_demo

    with live_view() as show:
        result = run_demo(Home.default(), show)
    emit_summary(as_json, result.network, result.summary)
    for finding in result.findings:
        note(f"Checked: {finding}", "green")
