"""A batch job before any money moves: its file, its inputs, its limits and its groups."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cli.job.starting import Template, new
from market.base.errors import InputError, PeerError
from market.protocol.spec import FULL_COVERAGE
from market.settings.network import Tariff
from market.settings.request import Request
from node.poster.batch import draft as drafting
from node.poster.batch import rehearsal
from node.poster.batch.draft import cut_groups
from node.poster.batch.inputs import find_inputs, given_inputs
from node.poster.batch.output import validate_vacant
from node.poster.batch.plan import BatchPlan
from node.poster.submit.draft import draft_job, open_draft
from node.system.home import Home
from tensorbid import Client
from tests.batches import ECHO, write_batch, write_files
from tests.parties import MINER

TREE = ("a/1.txt", "a/2.md", "a/deep/1.txt", "a/.hidden.txt", "a/.git/1.txt", "b/1.txt", "c[1]/*")
CONFIRM = '[task]\nwasm = "a.wasm"\ninputs = "a"\n[audit]\nconfirm = '


def drafted(path):
    return draft_job(Home(path.parent / "home"), Request.load(path).job)


def test_a_draft_removes_what_a_killed_one_left_and_spares_one_that_lives(tmp_path):
    home = Home(tmp_path)
    with open_draft(home, lambda store, _: (store, store.write(b"kept"))) as (store, blob):
        write_files(home.jobs / "draft-killed", {"blobs/large": b"left"})
        with open_draft(home, lambda *_: None):
            assert not (home.jobs / "draft-killed").exists()
        assert store.read(blob) == b"kept"
    assert not list(home.jobs.iterdir())


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["a/*.txt"], ["1.txt"]),
        (["a"], ["1.txt", "2.md", "deep/1.txt"]),
        (["a/**"], ["1.txt", "2.md", "deep/1.txt"]),
        (["a/**/*.txt"], ["1.txt", "deep/1.txt"]),
        (["a/.*.txt"], [".hidden.txt"]),
        (["*/1.txt"], ["a/1.txt", "b/1.txt"]),
        (["b/1.txt", "a/1.txt", "a/../a/1.txt"], ["b/1.txt", "a/1.txt"]),
        (["a/d*/../../b/*"], ["b/1.txt"]),
        (["c[1]/*"], ["*"]),
    ],
)
def test_a_name_is_the_path_below_what_the_patterns_share(tmp_path, patterns, names):
    write_files(tmp_path, dict.fromkeys(TREE, b""))
    assert [each.name for each in find_inputs([tmp_path / p for p in patterns])] == names


def test_earlier_outputs_pipes_and_looping_links_are_not_inputs(tmp_path):
    write_files(tmp_path, dict.fromkeys(("a.txt", "out/a.txt", "out/.tensorbid/record.json"), b""))
    os.mkfifo(tmp_path / "pipe.txt")
    (tmp_path / "loop").symlink_to(tmp_path)
    for pattern in ("**/*.txt", ".", "out"):
        assert [each.name for each in find_inputs([tmp_path / pattern])] == ["a.txt"]


def test_a_pattern_with_no_file_and_a_broken_link_are_named(tmp_path):
    with pytest.raises(InputError, match=r"No file matches .*gone/\*\.txt"):
        find_inputs([tmp_path / "gone/*.txt"])
    (tmp_path / "link.txt").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"Cannot read .*link\.txt"):
        find_inputs([tmp_path / "*.txt"])


@pytest.mark.parametrize(
    "name", ["../up", "/root", "a/../../up", "", "a//b", "a\0", ".tensorbid/x", "x" * 256, "\ud800"]
)
def test_no_name_leads_out_of_the_output_folder(name):
    with pytest.raises(InputError, match="inside the output folder"):
        given_inputs({name: b""})


def test_a_stored_name_keeps_its_bytes_and_is_checked_again():
    plan = BatchPlan(names=(os.fsdecode(b"caf\xe9 100%41\n"), "naïve"), groups=())
    assert BatchPlan.decode(plan.encode()) == plan
    with pytest.raises(PeerError, match="leads out"):
        BatchPlan.decode('{"names": ["%2E%2E/up"], "groups": []}')


def test_no_file_is_overwritten_and_no_link_is_followed(tmp_path):
    (tmp_path / "sub").symlink_to("elsewhere")
    validate_vacant(tmp_path, ["other/a"])
    with pytest.raises(InputError, match="already holds 'sub'"):
        validate_vacant(tmp_path, ["sub/a"])
    with pytest.raises(InputError, match="both an input and a folder"):
        given_inputs({"a": b"", "a/b": b""})


@settings(max_examples=25)
@given(st.lists(st.integers(0, 3 << 20), min_size=1, max_size=300), st.integers(1, 5))
def test_every_input_is_in_one_group_and_the_first_and_last_are_alone(sizes, shards):
    groups = cut_groups(sizes, shards, most=16)
    assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
    assert all(len(g) <= 16 and sum(sizes[i] for i in g) <= 4 << 20 for g in groups)
    assert {len(group) for group in groups[:shards] + groups[-shards:]} == {1}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('[task]\ninputs = "a"', "give either wasm"),
        ('[task]\nwasm = "a.wasm"', "'task.inputs' is missing"),
        ('[task]\nwasm = "a.wasm"\ninput = "a"', "Did you mean 'inputs'"),
        ('[tasks]\nwasm = "a.wasm"', "Did you mean 'task'"),
        ('wasm = "a.wasm"', r"Move it under \[task\]"),
        ('[task]\nwasm = "a.wasm"\ninputs = ""', "it is empty"),
        ('[task]\nwasm = "a.wasm"\ninputs = "a"\nseconds = 1', "with image. Use fuel"),
        ('[task]\nwasm = "a.wasm"\ninputs = "a"\nmemory = "5GiB"', "at most 4 GiB"),
        ('[task]\nwasm = "a.wasm"\ninputs = "a"\n[train]\nshards = 2', r"no \[train\]"),
        (CONFIRM + '"twice"', "'miner', 'replay' or 'sample'"),
        (CONFIRM + '"replay"\ncoverage = 0.5', "replays every task. Remove coverage"),
        (CONFIRM.replace("[audit]", "shards = 1\n[audit]") + '"miner"', r"Raise task\.shards"),
        (CONFIRM + f'"miner"\n[miners]\nonly = "{MINER.address}"', "Name another"),
        ('[task]\nimage = "python:3.12"\ninputs = "a"', "registry and digest"),
    ],
)
def test_a_fault_in_the_file_names_the_fix(tmp_path, table, message):
    (tmp_path / "job.toml").write_text(table)
    with pytest.raises(InputError, match=message):
        Request.load(tmp_path)


def test_the_price_follows_from_the_fuel_and_the_digest_from_the_inputs(tmp_path):
    found = []
    for fuel, content in ((10**9, b"a"), (10**10, b"a"), (10**9, b"b")):
        with drafted(write_batch(tmp_path, {"x": content}, fuel=fuel)) as draft:
            found.append((draft.max_cost(Tariff(closing_fee="0")), draft.data_digest))
    (cost, digest), (dearer, same), (equal, other) = found
    assert dearer == pytest.approx(10 * cost, rel=0.01)
    assert (same, equal) == (digest, cost)
    assert other != digest


@pytest.fixture
def with_miners(tmp_path, monkeypatch):
    """Draft a job of 24 inputs while so many miners are online."""

    def draft(online, **settings):
        listing = SimpleNamespace(message=SimpleNamespace(rate=0, kinds=["wasm"]))
        supply = SimpleNamespace(resources=[SimpleNamespace(listing=listing, stake=1)] * online)
        monkeypatch.setattr(drafting, "survey_supply", lambda *_: supply)
        contents = {str(number): b"" for number in range(24)}
        return drafted(write_batch(tmp_path, contents, fuel=10**10, **settings))

    return draft


@pytest.mark.parametrize(
    ("online", "settings", "confirm"),
    [
        (3, {}, "miner"),
        (3, {"coverage": 0.2}, "miner"),
        (2, {}, "replay"),
        (1, {"shards": 8}, "replay"),
        (8, {"shards": 2}, "replay"),
        (8, {"coverage": 1}, "replay"),
        (8, {"confirm": "replay"}, "replay"),
        (1, {"confirm": "miner"}, "miner"),
        (1, {"confirm": "sample"}, "sample"),
    ],
)
def test_the_miners_at_hand_choose_how_outputs_are_confirmed(
    with_miners, online, settings, confirm
):
    with with_miners(online, **settings) as draft:
        assert draft.facts["confirm"] == confirm
        assert (draft.spec(Tariff()).coverage == FULL_COVERAGE) == (confirm == "replay")
        assert draft.planned_units == (48 if confirm == "miner" else 24)
        assert ("Only one miner" in "".join(draft.notes)) == ((online, confirm) == (1, "miner"))


@pytest.mark.parametrize("members", [1, 3, 9])
def test_no_listing_moves_the_most_that_a_job_can_cost(with_miners, monkeypatch, members):
    monkeypatch.setattr(Tariff, "committee_size", members)
    most = {}
    for case in ((1, None), (4, None), (4, "miner"), (4, "replay"), (4, "sample")):
        with with_miners(case[0], shards=4, confirm=case[1]) as draft:
            most[case] = draft.max_cost(Tariff())
    assert most[1, None] == most[4, None] == max(most.values())
    assert most[4, "sample"] < min(most[4, "miner"], most[4, "replay"])


def test_limits_come_from_the_inputs_that_end_and_the_rest_are_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(rehearsal._TRIAL, "fuel", 10**7)
    monkeypatch.setitem(rehearsal._LEAST, "fuel", 1)
    path = write_batch(tmp_path, {"long": bytes(90_000), "endless": b"@"})
    path.write_text(path.read_text().replace("fuel = 1000000", ""))
    with drafted(path) as draft:
        assert (draft.facts["output"], draft.facts["fuel"] < 10**7) == (360_000, True)
        (note,) = draft.notes
    assert "1 of the 2 inputs" in note
    assert "On 'endless' the program ran out of fuel (task.fuel is " in note


def test_an_input_may_not_take_longer_than_the_network_gives_a_task(tmp_path):
    with (
        pytest.raises(InputError, match=r"allows a task 7,200\. Lower task\.fuel"),
        drafted(write_batch(tmp_path, {"x": b""}, fuel=10**13)),
    ):
        pass


def test_the_template_runs_as_it_is(tmp_path):
    new(Template.WASM, tmp_path, as_json=True)
    with drafted(tmp_path / "job.toml") as draft:
        assert (draft.facts["inputs"] > draft.facts["tasks"] > 10, draft.notes) == (True, ())


@pytest.mark.parametrize(
    ("program", "inputs", "options", "message"),
    [
        ("echo.wat", [b"a"], {"feul": 1}, "Did you mean 'fuel'"),
        ("echo.wat", [b"a"], {"shards": 0}, ": shards is 0, but"),
        ("echo.wat", [b"a"], {"shards": 1, "confirm": "miner"}, 'shards, or set confirm="replay"'),
        ("echo.wat", [b"a", "b"], {}, "Give inputs as"),
        ("echo.wat", [], {}, "from 1 to"),
        ("echo.wat", "*.txt", {}, "Check inputs"),
        ("tool", [b"a"], {}, "neither a file"),
    ],
)
def test_map_names_the_argument(tmp_path, monkeypatch, program, inputs, options, message):
    monkeypatch.chdir(tmp_path)
    Path("echo.wat").write_text(ECHO)
    with pytest.raises(InputError, match=message):
        Client(home=tmp_path).map(program, inputs, budget="1", **options)


@pytest.mark.parametrize(
    ("name", "message"), [("a.wat", "not WebAssembly text"), ("a.wasm", "not a WebAssembly module")]
)
def test_a_file_that_is_no_program_is_refused(tmp_path, name, message):
    (tmp_path / name).write_text("print(1)")
    with (
        pytest.raises(InputError, match=message),
        drafted(write_batch(tmp_path, {"x": b""}, wasm=name)),
    ):
        pass


def test_a_batch_job_is_quoted_from_python_with_no_wallet(tmp_path):
    (program := tmp_path / "echo.wat").write_text(ECHO)
    quote = Client(home=tmp_path).quote_map(program, [os.urandom(30_000), b"b"], confirm="sample")
    assert (quote.examples, quote.steps, quote.miners_online) == (2, 0, None)
    assert 0 < quote.likely_cost < quote.max_cost
    assert 30_000 < quote.upload_bytes < 100_000
