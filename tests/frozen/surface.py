"""Lists all that programs may rely on. `python -m tests.frozen.surface` adds what is new."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import typer

from cli.main import app
from market.base.record import Record
from market.settings.jobfile import BatchFile, JobFile
from market.settings.network import Network
from node.operator.config import NodeConfig
from node.poster.records.receipt import Receipt
from node.poster.records.summary import Summary
from node.testnet.testnet import TestnetView
from node.web.dashboard.app import build_app
from node.web.inference.bodies import Chat, Completion, Inference
from tensorbid.hvd import global_process_set

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = ("tensorbid", "tensorbid.distributed", "tensorbid.hvd")
OWN = ("tensorbid", "node", "market")
SCHEMAS = {
    "file job.toml": (JobFile, BatchFile),
    "file node.toml": (NodeConfig,),
    "file network.toml": (Network,),
    "json summary": (Summary,),
    "json receipt": (Receipt,),
    "json testnet": (TestnetView,),
    "route POST /infer": (Inference,),
    "route POST /v1/completions": (Completion,),
    "route POST /v1/chat/completions": (Chat,),
}


def surface():
    """One line for each name, argument, flag and key, so that adding one changes no other."""
    lines = {*python_names(), *command_line(), *dashboard_routes()}
    for name, models in SCHEMAS.items():
        for schema in (model.model_json_schema() for model in models):
            lines |= {f"{name} {key}" for key in keys(schema, schema)}
    return lines


def python_names():
    seen = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield f"python {path}"
            if seen.setdefault(id(value), path) == path:
                yield from details(path, value)
    yield from members("Api", import_module("node.web.inference.api").Api, ("url", "wait", "close"))


def details(path, value):
    if inspect.isfunction(value):
        yield from arguments(path, value)
    elif inspect.isclass(value):
        is_record = dataclasses.is_dataclass(value)
        names = [field.name for field in dataclasses.fields(value)] if is_record else []
        names += getattr(value, "model_fields", ())
        for base in value.__mro__:
            if base.__module__.startswith(OWN) and base is not Record:
                names += [name for name in vars(base) if not name.startswith(("_", "model_"))]
            if base is not value and issubclass(base, Exception):
                yield f"python {path} extends {base.__name__}"
        yield from members(path, value, names)
        if not is_record and inspect.isfunction(vars(value).get("__init__")):
            yield from arguments(path, value.__init__)


def members(path, owner, names):
    for name in names:
        yield f"python {path}.{name}"
        if inspect.isroutine(member := getattr(owner, name, None)):
            yield from arguments(f"{path}.{name}", member)


def arguments(path, function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(given):
        is_positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        default = getattr(each.default, "__name__", None) or repr(each.default)
        is_opaque = type(each.default) is object or each.default is global_process_set
        default = "..." if is_opaque else default
        shown = each.replace(annotation=each.empty, default=each.empty)
        ending = "" if each.default is each.empty else f"={default}"
        yield f"python {path}({f'{place}: ' * is_positional}{shown}{ending})"


def commands(group=None, path=()):
    group = group or typer.main.get_command(app)
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def command_line():
    for name, command in commands():
        yield f"command {name}"
        places = iter(range(len(command.params)))
        for each in command.params:
            is_flag = each.param_type_name == "option"
            spellings = (*each.opts, *each.secondary_opts) if is_flag else [f"<{next(places)}>"]
            yield from (f"command {name} {s}{' required' * each.required}" for s in spellings)


def dashboard_routes():
    whole = build_app(None).openapi()
    for path, methods in whole["paths"].items():
        for method, route in methods.items():
            name = f"route {method.upper()} {path}"
            yield from (f"{name} ?{each['name']}" for each in route.get("parameters", ()))
            answer = route["responses"]["200"]["content"]["application/json"]["schema"]
            yield from (f"{name} {key}" for key in keys(answer, whole))


def keys(schema, whole, prefix=""):
    if "$ref" in schema:
        target = whole
        for part in schema["$ref"].split("/")[1:]:
            target = target[part]
        yield from keys(target, whole, prefix)
    for inner in (*schema.get("anyOf", ()), schema.get("items") or {}):
        if inner:
            yield from keys(inner, whole, prefix)
    for name, inner in schema.get("properties", {}).items():
        yield prefix + name
        yield from keys(inner, whole, f"{prefix}{name}.")


def frozen():
    return set(SNAPSHOT.read_text().splitlines()) if SNAPSHOT.exists() else set()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(frozen() | surface())))
