import os

import pytest
import safetensors.torch
import torch
from torch import nn

from market.base.errors import InputError
from node.poster.models.weights import freeze, load_weights


def network(classes=3, width=5):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, classes))


SAVERS = {
    "safetensors": safetensors.torch.save_file,
    "pt": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "checkpoint": lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
    "parallel": lambda state, path: torch.save({f"module.{k}": v for k, v in state.items()}, path),
    "double": lambda state, path: torch.save({k: v.double() for k, v in state.items()}, path),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_weights_load_however_they_were_saved(tmp_path, saver):
    source, module = network(), network()
    SAVERS[saver](source.state_dict(), tmp_path / "start.bin")
    assert load_weights(module, tmp_path / "start.bin") == set()
    torch.testing.assert_close(module.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_last_layer_for_other_classes_starts_afresh(tmp_path, caplog):
    source, module = network(classes=1000), network()
    torch.save(source.state_dict(), tmp_path / "start.pt")
    assert load_weights(module, tmp_path / "start.pt") == {"2.weight", "2.bias"}
    assert torch.equal(module[0].weight, source[0].weight)
    assert "start afresh" in caplog.text


def test_a_tied_tensor_may_be_saved_once(tmp_path):
    module = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    module[1].weight = module[0].weight
    torch.save({"0.weight": torch.eye(4)}, tmp_path / "start.pt")
    load_weights(module, tmp_path / "start.pt")
    assert torch.equal(module[1].weight, torch.eye(4))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda _: network(width=6).state_dict(), r"'0.weight' with shape \(6, 4\)"),
        (lambda _: network()[:2].state_dict(), "lacks '2.weight', '2.bias'"),
        (lambda _: network().state_dict() | {"x": torch.ones(1)}, "'x', which the model lacks"),
        (lambda _: [torch.ones(1)], "not a state_dict"),
        (lambda _: network(), "holds more than weights"),
        (MakesFolder, "holds more than weights"),
    ],
)
def test_other_weights_are_refused_and_no_code_runs(tmp_path, content, message):
    torch.save(content(tmp_path / "ran"), tmp_path / "start.pt")
    with pytest.raises(InputError, match=message):
        load_weights(network(), tmp_path / "start.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content", [b"", b"hello, world", b"PK\3\4 cut", b"\x10" + bytes(7) + b"{"]
)
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "start.pt").write_bytes(content)
    with pytest.raises(InputError, match=r"start\.pt is damaged"):
        load_weights(network(), tmp_path / "start.pt")


def test_freeze_takes_modules_and_patterns():
    freeze(module := network(), ["0", "*.bias"])
    assert [n for n, p in module.named_parameters() if p.requires_grad] == ["1.weight", "2.weight"]
    with pytest.raises(InputError, match="matches no parameter"):
        freeze(module, ["encoder"])
