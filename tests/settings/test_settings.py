import json

import pytest

from market.base.errors import InputError
from market.settings.jobfile import JobFile
from market.settings.network import Tariff
from market.settings.reading import load_settings
from node.operator.config import NodeConfig, NodeFiles, init_node
from tests.parties import WALLET

JOB = """\
[model]
name = "mlp"
[data]
path = "données/train.csv"
[train]
steps = 30
[pay]
budget = "12.5"
"""


def load(tmp_path, text, model=JobFile, name="job.toml", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return load_settings(tmp_path / name, model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    clean = load(tmp_path, JOB)
    assert clean.data.path == tmp_path / "données/train.csv"
    assert load(tmp_path, JOB.replace("\n", "\r\n"), encoding=encoding) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stpes", "unknown key 'train.stpes'. Did you mean 'steps'?"),
        ("[pay]", "[Pay]", "Did you mean 'pay'?"),
        ("steps = 30", "coverage = 1", r"Move it under \[audit\]"),
        ("30", "0", "train.steps is 0, but it should be greater than or equal to 1"),
        ("30", "true", "train.steps: true and false"),
        ("30", '"many"', "train.steps is 'many'"),
        ('"12.5"', "12.5", "in quotes"),
        ('"12.5"', '"12,5"', "Write digits with a point"),
        ('"12.5"', "\u201c12.5\u201d", "straight quotes"),
        ("= 30", "=\u00a030", "no-break spaces"),
        ("[pay]", "[miners]\nmemory = 8\n[pay]", "miners.memory: 8 bytes .* Give a unit"),
        ("[pay]", '[miners]\ndevice = "gpu"\n[pay]', "miners.device .* 'cpu' or 'cuda'"),
        ("[pay]", '[audit]\narithmetic = "native"\n[pay]', "audit.arithmetic .* be 'exact'"),
        ("[pay]", '[audit]\narithmetic = "exact"\ninexact = true\n[pay]', "Remove one of the two"),
        ('name = "mlp"', "", "give one of factory"),
        ("[model]", "version = 2\n[model]", "version 2 .* Upgrade"),
        ("steps = 30", "steps 30", "not valid TOML.*line 6"),
        ("steps = 30", "# the poster\u2019s, in C:\\\nsteps 30", r"line 7.*Mend that line\.$"),
        ('"mlp"', "mlp", "Put a text in quotes"),
        ("steps = 30", "flip = True", "true and false in small letters"),
        ("données/train", "data\\sales", "write paths with /"),
        ("données/train", "data\\train", "data.path: .* Write paths with /"),
        ("30", "[" * 5000, "nested too deeply|not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, JOB.replace(old, new))


@pytest.mark.parametrize("written", [r"'données\train.csv'", r'".\\données\\train.csv"'])
def test_a_backslash_separates_folders_whatever_is_on_the_disk(tmp_path, written):
    clean, text = load(tmp_path, JOB), JOB.replace('"données/train.csv"', written)
    assert load(tmp_path, text) == clean
    (tmp_path / "données\\train.csv").touch()
    assert load(tmp_path, text) == clean


def test_the_folder_of_a_file_may_have_a_backslash_in_its_name(tmp_path):
    (folder := tmp_path / "a\\b").mkdir()
    assert load(folder, JOB).data.path == folder / "données/train.csv"


def test_only_a_network_with_no_prices_needs_no_budget(tmp_path):
    pay = load(tmp_path, JOB.replace('budget = "12.5"', "")).pay
    assert pay.escrow(Tariff(rate="0")) == 0
    with pytest.raises(InputError, match=r"pay\.budget is missing"):
        pay.escrow(Tariff(free_jobs=True))


def test_an_oversized_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="over the limit"):
        load(tmp_path, JOB + "#" * (1 << 20))


@pytest.mark.parametrize("line", ["{} = 1", "[{}]", "x = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", ' "a=," '])
def test_a_key_of_very_many_parts_is_refused_before_it_is_parsed(tmp_path, line, part):
    with pytest.raises(InputError, match="nested too deeply"):
        load(tmp_path, JOB + line.format(".".join([part] * 2000)))


def test_points_in_texts_and_comments_are_no_key(tmp_path):
    points = "a." * 100
    for quotes in ('"', "'", '"""', "'''"):
        line = f"label = {quotes}{points}{quotes} # {points}\n[train]"
        assert load(tmp_path, JOB.replace("[train]", line)).data.label == points


def test_a_size_may_have_any_space_before_its_unit(tmp_path):
    job = load(tmp_path, JOB.replace("[pay]", '[miners]\nmemory = " 8\u00a0GiB"\n[pay]'))
    assert job.miners.memory == 8 << 30


def test_a_flat_json_config_works(tmp_path):
    flat = json.dumps({"wallet": WALLET.lower(), "mining": False, "mining_script": "idle.sh"})
    assert load(tmp_path, flat, NodeConfig, "config.json").wallet == WALLET


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"limits": {"cache": "4,5 GB"}}', "limits.cache: '4,5 GB' is not a size"),
        ('{"limits": {"memory": NaN}}', "limits.memory: nan is not a size"),
        ('{"limits": {"memory": "1 MB"}}', "greater than or equal to"),
        ('{"rate": "1", "rate": "2"}', "'rate' is given twice"),
        ('{"rate": "1",\n}', "Remove the comma"),
        ('// mine\n{"rate": "1"}', "comments"),
        ("\n", "is empty"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_in_json_is_named_with_its_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text, NodeConfig, "config.json")


@pytest.mark.parametrize(
    ("wallet", "message"),
    [(WALLET[:-1] + "D", "checksum"), (WALLET[:-1], "40 hex"), ("0x" + "0" * 40, "zero address")],
)
def test_a_mistyped_wallet_is_refused(tmp_path, wallet, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, f'wallet = "{wallet}"', NodeConfig)


def test_init_keeps_the_key_and_never_changes_the_wallet(tmp_path):
    path = tmp_path / "node.toml"
    key = init_node(path, {"wallet": WALLET}).keystore.read_bytes()
    assert init_node(path, {"wallet": WALLET}).keystore.read_bytes() == key
    with pytest.raises(InputError, match="another wallet"):
        init_node(path, {"wallet": "0x" + "12" * 20})
    assert NodeFiles.load(path).config.wallet == WALLET
