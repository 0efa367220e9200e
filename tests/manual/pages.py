"""What each page expects its reader to have, and to do between its commands.

A function prepares the reader. It may return what follows a step, by how that step starts.
"""

import re
import shutil

from wasmtime import wat2wasm

from ledger.keys import stated_address
from node.system.home import Home
from tests.batches import write_files
from tests.commands import ROOT, Terminal
from tests.parties import WALLET

LEFT_OUT = {
    "make demo": "test_demo.py runs it",
    "make test": "CI runs it",
    "make simulate": "it has its own target",
    "make setup": "it is done",
    "sudo ": "it changes the machine",
    "tensorbid node unit | sudo": "it changes the machine",
    "journalctl": "it needs systemd",
    "tensorbid rig -np 8 -H": "it needs two other machines",
}
_ADDRESS = r"0x[0-9a-fA-F]{40}"
_A_MODULE = """
import torch
module = model = torch.nn.Linear(4, 2)
x, loss_fn = torch.randn(400, 4), torch.nn.CrossEntropyLoss()
dataset = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""


def readme(reader):
    _own_data(reader)
    reader.words["YOUR_ADDRESS"], reader.before = WALLET, _A_MODULE
    return {
        "tensorbid node init": lambda said: _learn_node(reader, "NODE_ADDRESS", said),
        "tensorbid rewards claim": lambda _: reader.interrupt(),
        "tensorbid serve": lambda _: reader.interrupt(),
        "tensorbid testnet down": lambda _: reader.sh("tensorbid testnet up"),
    }


def examples(reader):
    reader.folder = _copy_examples(reader)


def batch(reader):
    module = wat2wasm((ROOT / "cli/job/templates/wasm/count.wat").read_text())
    pages = {f"pages/{count}.txt": b"a word\n" * count for count in range(1, 6)}
    write_files(reader.folder, {"count.wasm": module, **pages})
    _testnet(reader)


def chain(reader):
    host = _other_chain(reader)
    return {"tensorbid wallet new": lambda said: _send_gas(host, said)}


def dashboard(reader):
    reader.words |= {"ADDRESS": WALLET, "curl": "curl --fail"}
    _testnet(reader, miners=0)


def data(reader):
    reader.before = "import numpy\nimages, labels = numpy.zeros((9, 8, 8)), numpy.arange(9)\n"


def distributed(reader):
    reader.before = "import torch\nbatches = torch.randint(1000, (2, 2, 16))\n"
    _testnet(reader)


def fine_tuning(reader):
    _own_data(reader)
    _testnet(reader)


def hand_off(reader):
    _testnet(reader)
    return {
        "tensorbid job submit": lambda said: reader.words.update(
            ID=re.search(r"job watch (\w+)", said)[1]
        )
    }


def mining(reader):
    _copy_examples(reader)
    reader.words["WALLET"] = WALLET
    return {"tensorbid node run": lambda said: _learn_node(reader, "NODE", said)}


def network(reader):
    _send_gas(_other_chain(reader), reader.sh("tensorbid wallet new"))
    verifier = Terminal(reader.root / "verifier").json("node", "init", "--role", "verifier")
    peer_id = verifier["peer"].rpartition("/")[2]
    reader.words |= {"203.0.113.7": "127.0.0.1", "ADDRESS": verifier["address"], "PEER_ID": peer_id}
    return {
        "tensorbid node init": lambda said: reader.words.update(
            PEER=re.search(r"/ip4/\S+/p2p/\w+", said)[0]
        )
    }


def posting(reader):
    def learn_output(_):
        (model,) = reader.folder.glob("**/out/*/model.safetensors")
        reader.words |= {"out/ID": str(model.parent), "job.toml": "my-job/job.toml"}

    _own_data(reader)
    _testnet(reader)
    return {"tensorbid job submit my-job": learn_output}


def predicting(reader):
    _write_penguins(reader.folder / "table.csv", island=True)
    _testnet(reader)


def private(reader):
    def go_to_the_verifier(said):
        flags = " ".join(re.findall(f"--member {_ADDRESS}", said)[-2:])
        reader.words |= {"192.168.1.10": "127.0.0.1", "--member 0x... --member 0x...": flags}
        reader.home = first.root

    def come_back(_):
        shutil.copy(first.network, other.network)
        reader.home = other.root

    first, other = Home(reader.root / "verifier"), Home(reader.home)
    _write_penguins(reader.folder / "train.csv", island=False)
    return {"tensorbid network join": go_to_the_verifier, "tensorbid node run": come_back}


def programs(reader):
    """`make` takes these few chapters for all."""
    chapters = {f"{count}.txt": b"In the beginning.\n" * count for count in range(1, 7)}
    write_files(_copy_examples(reader) / "data" / "chapters", chapters)


def python(reader):
    _testnet(reader)


def released(reader):
    _own_data(reader)
    _testnet(reader)


def rigs(reader):
    step = "loss_fn(model(x), dataset.tensors[1]).backward()\noptimizer.step()\n"
    reader.before = _A_MODULE
    return {
        "import tensorbid.hvd": lambda _: (reader.folder / "train.py").write_text(
            next(reader.folder.glob("step_*.py")).read_text() + step
        )
    }


def serving(reader):
    def hire_a_model(_):
        reader.interrupt()
        reader.before = (
            "from tensorbid import DistributedModel\nfrom transformers import AutoTokenizer\n"
            "tokenizer = AutoTokenizer.from_pretrained(name := 'distilbert/distilgpt2')\n"
            "tokenizer.pad_token = tokenizer.eos_token\n"
            "model = DistributedModel(name, budget='20')\n"
        )

    reader.words["curl"] = "curl --fail"
    _testnet(reader)
    return {"from openai": lambda _: reader.interrupt(), "curl": hire_a_model}


def _testnet(reader, miners=2):
    reader.sh(f"tensorbid testnet up --miners {miners}")


def _other_chain(reader):
    host = Terminal(reader.root / "host")
    url = host.json("testnet", "up", "--miners", 0)["rpc_url"]
    reader.words |= {"https://rpc.example.org": url, "URL": url}
    return host


def _send_gas(host, said):
    host.run("testnet", "faucet", re.search(_ADDRESS, said)[0])


def _learn_node(reader, placeholder, said):
    reader.words[placeholder] = node = stated_address(reader.home / "node.key.json")
    assert node in said


def _copy_examples(reader):
    shutil.copytree(ROOT / "node/testnet/digits", reader.folder / "node/testnet/digits")
    made = shutil.ignore_patterns("data", "out", "*.wasm", "*.tar")
    return shutil.copytree(ROOT / "examples", reader.folder / "examples", ignore=made)


def _own_data(reader):
    reader.sh(f"python {_copy_examples(reader) / 'data.py'} 0.01")
    (reader.folder / "examples/data/clothes-train").rename(reader.folder / "photos")
    (reader.folder / "examples/data/bible-train.txt").rename(reader.folder / "notes.txt")
    (reader.folder / "examples/data/chats-train.jsonl").rename(reader.folder / "chats.jsonl")
    _write_penguins(reader.folder / "table.csv", island=True)


def _write_penguins(path, island):
    rows = (line.split(",") for line in (ROOT / "examples/penguins/train.csv").read_text().split())
    path.write_text("".join(",".join(row[: 1 + island] + row[2:]) + "\n" for row in rows))


def simulator(_reader):
    """Its commands are left out."""


def training(_reader):
    """Its one block only defines a method, so it needs nothing."""
