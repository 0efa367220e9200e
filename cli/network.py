"""The `network` commands start a network, either on a chain or as a private one with none."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli import committee
from cli.opening import open_network, unlock
from cli.options import Json, Keystore, PasswordFile, RpcUrl, parse_address, parse_verifier
from cli.output import emit, note, warn
from market.base.errors import InputError
from node.system.home import Home

if TYPE_CHECKING:
    from market.settings.network import Network, Verifier

app = typer.Typer(name="network", help="Start your own network, and change its verifiers.")

ClosingFee = Annotated[
    str | None,
    typer.Option(
        metavar="TOKENS", help="Each lease pays this to whoever closes it.", show_default="0.001"
    ),
]


@app.command()
def create(
    host: Annotated[
        str, typer.Option(help="This machine's IP address, as the others reach it.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65_535, help="The port to listen on.")] = 4801,
    member: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="Repeat for each that `network join` printed."),
    ] = None,
    verifier: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS=MULTIADDR", help="Repeat for each further verifier."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Start a private network with no chain and no money. This machine keeps its log."""
    from node.operator.founding import found_network

    home = Home.default()
    members = [parse_address(text) for text in member or ()]
    others = [parse_verifier(text) for text in verifier or ()]
    network, files = found_network(home, host, port, members, others)
    value = {
        "network": str(home.network),
        "config": str(files.path),
        "peer": network.verifiers[0].peer,
        "members": network.members,
    }
    emit(as_json, value, {**value, "members": ", ".join(network.members)})
    note(
        f"Run {_run_command(files.path, home.node_config)} here, and leave it running. Copy "
        "network.toml into the home of every other machine, and start its miner."
    )
    if host.startswith("127.") or host == "::1":
        note("Only this machine can reach the network. For others, create it with --host.")


@app.command()
def join(as_json: Json = False) -> None:
    """Make this machine's keys for a private network, and print its addresses."""
    from node.operator.founding import enrol_machine

    home = Home.default()
    poster, miner, config = enrol_machine(home)
    value = {"miner": miner, "poster": poster, "config": str(config)}
    emit(as_json, value, f"--member {miner} --member {poster}")
    note(
        "Those are this machine's miner and poster. Give them to `tensorbid network create`, or "
        f"add them to members in the network's file.\nThen copy that file to {home.network}, and "
        f"run {_run_command(config, home.node_config)}."
    )


@app.command()
def deploy(
    rpc_url: Annotated[str, typer.Option(help="The chain to deploy to.")],
    token: Annotated[
        str | None, typer.Option(help="An ERC-20 to pay in.", show_default="a new token")
    ] = None,
    verifier: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS=MULTIADDR",
            help="Repeat for each verifier.",
            show_default="this home's",
        ),
    ] = None,
    bootstrap: Annotated[
        list[str] | None,
        typer.Option(metavar="MULTIADDR", help="Repeat for each relay that nodes join through."),
    ] = None,
    member: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="Repeat for each member.", show_default="open to all"),
    ] = None,
    threshold: Annotated[
        int | None,
        typer.Option(min=1, help="How many verifiers must agree.", show_default="a majority"),
    ] = None,
    confirmations: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=10_000,
            help="How many later blocks confirm a transaction.",
            show_default="6; 0 on a development chain",
        ),
    ] = None,
    claim_window: Annotated[
        int, typer.Option(min=1, max=365 * 86_400, help="The seconds to claim after a deadline.")
    ] = 86_400,
    rate: Annotated[str, typer.Option(help="The going price of 10^12 operations.")] = "1",
    closing_fee: ClosingFee = None,
    max_gas_price: Annotated[
        float, typer.Option(help="Above this many gwei, transactions wait for cheaper gas.")
    ] = 500,
    public_rpc_url: Annotated[
        str | None, typer.Option(help="The URL to write in the file.", show_default="--rpc-url")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The file to write.", show_default="the home's network.toml")
    ] = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Deploy the contracts, and write a network.toml to share."""
    from node.operator import deploy as deploying

    home = Home.default()
    path, shared_url = (out or home.network).absolute(), public_rpc_url or rpc_url
    for url in (rpc_url, shared_url):
        deploying.validate_rpc_url(url)
    deploying.validate_vacant(path)
    token = None if token is None else parse_address(token)
    verifiers = [parse_verifier(text) for text in verifier or ()]
    relays = [text.strip() for text in bootstrap or ()]
    for relay in relays:
        deploying.validate_dialable(relay)
    members = [parse_address(text) for text in member or ()]
    if not verifiers:
        deploying.validate_enough(rpc_url, 0)
    key = unlock(keystore or home.wallet, password_file)
    verifiers = verifiers or [_own_verifier(home, path)]
    plan = deploying.DeploymentPlan(
        verifiers,
        token,
        threshold,
        confirmations,
        claim_window,
        rate,
        closing_fee,
        bootstrap=relays,
        members=members,
        max_gas_price=max_gas_price,
    )
    network = deploying.deploy_network(home, key, rpc_url, plan)
    deploying.write_network(path, network.model_copy(update={"rpc_url": shared_url}))
    _report_deployment(path, network, shared_url, as_json)


@app.command()
def upgrade(
    verifier: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS=MULTIADDR", help="Repeat for each further verifier."),
    ] = None,
    threshold: Annotated[
        int | None,
        typer.Option(min=1, help="How many must agree.", show_default="as now, or a majority"),
    ] = None,
    closing_fee: ClosingFee = None,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Deploy the new market for a network on the first contract, and update network.toml."""
    from node.operator import deploy as deploying
    from node.testnet.layout import TestnetFiles

    home, own, old = Home.default(), open_network(), open_network(rpc_url)
    if not old.has_first_contract:
        raise InputError("This network does not run the first contract, so it needs no upgrade.")
    testnets = TestnetFiles(home).network
    if testnets.exists() and open_network(path=testnets).market == old.market:
        raise InputError("This home is a testnet's, which moves at `tensorbid testnet up`.")
    added = [parse_verifier(text) for text in verifier or ()]
    key = unlock(keystore or home.wallet, password_file)
    new = deploying.deploy_successor(home, key, old, added, threshold, closing_fee)
    deploying.replace_network(home.network, deploying.with_market(own, new))
    _report_deployment(home.network, new, own.rpc_url, as_json)
    note(
        "Share that file. A node should change to it once its leases have closed. `tensorbid "
        "rewards claim --previous` and `tensorbid stake withdraw --previous` then take a node's "
        "money out of the old market, and `tensorbid job cancel` a poster's."
    )


for _command in (committee.committee, committee.propose, committee.sign, committee.submit):
    app.command()(_command)


def _report_deployment(path: Path, network: "Network", shared_url: str, as_json: bool) -> None:
    from node.operator.deploy import may_hold_secret

    if may_hold_secret(shared_url):
        warn(
            f"The RPC URL in {path} may hold an API key. Before you share the file, set rpc_url "
            "in it to a public endpoint."
        )
    omitted = {"version", "rpc_url", "timing", "max_gas_price", "previous"}
    value = {"network": str(path), **network.model_dump(exclude=omitted)}
    lists = {
        "verifiers": network.committee,
        "bootstrap": network.bootstrap,
        "members": network.members,
    }
    emit(as_json, value, {**value, **{key: ", ".join(each) or None for key, each in lists.items()}})


def _own_verifier(home: Home, network: Path) -> "Verifier":
    from node.operator.deploy import home_verifier, make_verifier
    from node.runtime.context import node_peer

    files, is_new = home_verifier(home)
    key, listen = unlock(files.keystore, None), (*files.config.announce, files.config.listen)[0]
    try:
        verifier = make_verifier(key.address, node_peer(key, listen))
    except InputError:
        raise InputError(
            f"The verifier of {files.path} listens on no fixed port. Give listen one there, or "
            "name the verifiers with --verifier."
        ) from None
    note(
        f"{'Made a verifier node' if is_new else 'Using the verifier node'}, {key.address}. Send "
        f"it gas, and start it with `tensorbid node run --config {files.path}`."
    )
    if (wanted := files.config.network or home.network) != network:
        note(f'It reads {wanted}, so first set network = "{network}" in its config.')
    if listen.split("/")[2] in ("127.0.0.1", "::1", "0.0.0.0", "::"):
        warn(f"Only this machine can dial {listen}. To serve others, see --verifier.")
    return verifier


def _run_command(config: Path, default: Path) -> str:
    flag = "" if config == default else f" --config {shlex.quote(str(config))}"
    return f"`tensorbid node run{flag}`"
