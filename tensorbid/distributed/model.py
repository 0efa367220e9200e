"""`DistributedModel`: an `nn.Module` whose layers live on hired miners."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import nn

from market.base.errors import InputError
from market.base.files import AnyPath
from market.settings.request import rewording
from node.operator.config import LOOPBACK
from node.poster.stages.interface import Marketplace
from node.poster.stages.model.client import FalseCalls, ModelSplit, StageClient
from node.poster.stages.model.mirror import Mirror, validate_unaltered
from node.poster.stages.model.passes import Passes
from node.poster.stages.model.remote_tensors import RemoteTensors
from node.poster.stages.model.saving import save, state_keys
from node.poster.stages.model.sources import is_pretrained, open_source
from node.poster.stages.model.traced import TracedModel
from tensorbid.distributed.optimizer import DistributedOptimizer
from tensorbid.options import WORDING, Tokens, settings_from

if TYPE_CHECKING:
    from node.poster.records.summary import Summary
    from node.poster.stages.model.language import LanguageModel, StageDecoder
    from node.web.inference.api import Api


class DistributedModel(nn.Module):
    """Splits a model by the memory that miners offer, and hires them. Close it to settle.

    Its submodules and parameters have the model's own names, and hold no values here.
    """

    def __init__(
        self,
        model: "AnyPath | nn.Module",
        *,
        training: bool = False,
        budget: Tokens | None = None,
        stages: int | None = None,
        replicas: int = 1,
        micro_batches: int | None = None,
        module: nn.Module | None = None,
        config: Mapping[str, Any] | None = None,
        coverage: float | None = None,
        max_price: Tokens | None = None,
        miners: Sequence[str] | None = None,
        device: Literal["cpu", "cuda"] | None = None,
        memory: str | int | None = None,
        home: AnyPath | None = None,
        rpc_url: str | None = None,
        keystore: AnyPath | None = None,
        password_file: AnyPath | None = None,
        listen: str = LOOPBACK,
        marketplace: Marketplace | None = None,
    ) -> None:
        """`model` is a Hugging Face name or folder, a module, or the path of `module`'s weights.

        It escrows `budget` tokens without asking: here for a causal language model, and at its
        first call for a model that must be traced. `config` changes a Hugging Face config.
        """
        super().__init__()
        counts = {"stages": stages, "replicas": replicas, "micro_batches": micro_batches}
        for name, count in counts.items():
            if (count is not None or name == "replicas") and (type(count) is not int or count < 1):
                raise InputError(f"{name} is {count!r:.40}. Give a whole number from 1.")
        self._stages, self._replicas, self._micro_batches = stages, replicas, micro_batches
        self._passes: Passes | None = None
        self._decoder: StageDecoder | None = None
        self._summary: Summary | None = None
        self._apis = ExitStack()
        self._is_closed = False
        with ExitStack() as exits, rewording(WORDING), torch.inference_mode(False):
            if marketplace is None:
                from node.poster.stages.marketplace import LiveMarketplace

                choices = {"coverage": coverage, "max_price": max_price, "miners": miners}
                settings = settings_from(budget, choices | {"device": device, "memory": memory})
                wallet = keystore, password_file
                marketplace = LiveMarketplace(settings, home, rpc_url, *wallet, listen)
            self._market = marketplace
            exits.callback(marketplace.close)
            self._remote = RemoteTensors(open_source(model, module, config), training)
            self._mirror = Mirror(self._remote)
            self._adopt_layers()
            self._kind = self._choose_kind()
            self._follow_changes()
            if not isinstance(self._kind, TracedModel):
                offers = marketplace.offered_memory()
                self._hire(self._kind.split(offers, stages, replicas, training))
            exits.pop_all()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kind = self._kind
        # A trace under the caller's autocast would hold types that the stages do not compute in.
        with self._remote.lock, torch.autocast("cpu", enabled=False):
            self._require_open()
            self._follow_changes()
            if not isinstance(kind, TracedModel):
                return kind.forward(
                    self._ready(), self._micro_batches, self.training, *args, **kwargs
                )
            batch = kind.prepare((args, kwargs), self._replicas * (self._micro_batches or 1))
            if self._passes is None:
                with rewording(WORDING):
                    offers = self._market.offered_memory()
                    self._hire(kind.split(batch, offers, self._stages, self._replicas))
            return kind.forward(self._ready(), batch, self.training)

    def create_optimizer(
        self,
        kind: type[torch.optim.Optimizer] | str = torch.optim.AdamW,
        params: Iterable[Any] | None = None,
        **options: Any,
    ) -> DistributedOptimizer:
        """Act like `kind(params, **options)`. By default `params` are all that are not frozen."""
        return DistributedOptimizer(self, kind, params, **options)

    def generate(self, inputs: Any = None, generation_config: Any = None, **options: Any) -> Any:
        from node.web.inference.generation import generate

        return generate(self.decoder(), inputs, generation_config, **options)

    def decoder(self) -> "StageDecoder":
        """Return a decoder that extends sequences, with their KV caches on the stages."""
        self._require_open()
        if self._decoder is None:
            raise InputError(
                f"{self._remote.source.name} cannot generate. That needs a causal language model "
                "of a family that docs/distributed.md lists."
            )
        self._follow_changes()
        return self._decoder

    def launch_api(self, port: int = 8000, host: str = "127.0.0.1", **options: Any) -> "Api":
        """Serve the model over HTTP until either is closed. This returns at once."""
        from node.web.inference.api import Api

        self._require_open()
        source = self._remote.source
        api = Api.launch(
            name=source.name,
            forward=self,
            decoder=self._decoder,
            source=source.origin,
            port=port,
            host=host,
            **options,
        )
        self._apis.callback(api.close)
        return api

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        """Return ordinary tensors under the model's own keys, once their audit has passed."""
        if keep_vars:
            return super().state_dict(destination=destination, prefix=prefix, keep_vars=True)
        keys = state_keys(self._remote)
        state = OrderedDict() if destination is None else destination
        with self._remote.lock:
            arrays = self._remote.values(dict.fromkeys(keys.values()))
            tensors = {name: torch.from_numpy(array) for name, array in arrays}
            self._remote.require_audited()
        state.update({prefix + key: tensors[name] for key, name in keys.items()})
        return state

    def save_pretrained(self, folder: AnyPath) -> None:
        """Write a Hugging Face model's standard folder, or model.safetensors for any other."""
        with self._remote.lock:
            save(self._remote, Path(folder).expanduser())

    @property
    def job(self) -> str | None:
        """The job's id, once miners are hired."""
        return self._passes.client.pipeline.job if self._passes else None

    @property
    def placement(self) -> dict[str, int]:
        """The stage of each parameter and buffer, once miners are hired."""
        places = self._passes.client.places if self._passes else {}
        return {name: stage for name, (stage, _) in places.items()}

    @property
    def false_calls(self) -> list[FalseCalls]:
        """What the audits have found so far. It is complete once the model is closed."""
        return self._passes.client.false_calls() if self._passes else []

    @property
    def summary(self) -> "Summary | None":
        """What was paid and refunded, once the model is closed."""
        return self._summary

    @property
    def config(self) -> Any:
        return self._remote.source.module.config

    @property
    def generation_config(self) -> Any:
        return self._remote.source.module.generation_config

    @property
    def device(self) -> torch.device:
        """The device on which the model's results arrive."""
        return torch.device("cpu")

    def close(self) -> None:
        """Fetch the weights that have changed, so that they can still be saved, and settle."""
        if self._is_closed:
            return
        self._is_closed = True
        with ExitStack() as exits:
            exits.callback(self._market.close)
            if self._passes:
                exits.callback(self._settle, self._passes.client)
                exits.callback(self._remote.detach)
            self._apis.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if (mirror := self.__dict__.get("_mirror")) and mirror.has_setting(name):
            return getattr(mirror.module, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Pass a new value for one of the model's own attributes on to the model."""
        if (mirror := self.__dict__.get("_mirror")) and mirror.has_setting(name):
            setattr(mirror.module, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> Any:
        raise InputError("A DistributedModel cannot be copied or pickled. Use its state_dict().")

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """Do nothing, so that a script's `model.to(device)` fetches no weights."""
        if fn(torch.zeros(0)).dtype != torch.float32:
            raise InputError("A DistributedModel computes in float32. Leave its dtype as it is.")
        return self

    def _adopt_layers(self) -> None:
        """Take on the mirror's tree of modules, so that they have the model's own names."""
        twin = self._mirror.module
        for part in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            self.__dict__[part] = twin.__dict__[part]
        # A module that is to be trained keeps the modes that its layers were given.
        self.training = twin.training
        if self.training != self._remote.is_training:
            self.train(self._remote.is_training)

    def _follow_changes(self) -> None:
        """Raise if the caller has changed the model in a way that the stages would ignore."""
        self._mirror.module.training = self.training
        self._mirror.validate()
        if not isinstance(self._kind, TracedModel):
            validate_unaltered(self._mirror.module, self._kind.built)

    def _choose_kind(self) -> "LanguageModel | TracedModel":
        source = self._remote.source
        if is_pretrained(source.module):
            from node.poster.stages.model.language import language_of

            if language := language_of(source):
                return language
        return TracedModel(self._remote, self._mirror)

    def _hire(self, split: ModelSplit) -> None:
        self._passes = Passes(self._remote.hire(self._market, split), self._remote)
        if not isinstance(self._kind, TracedModel):
            from node.poster.stages.model.language import StageDecoder

            self._decoder = StageDecoder(self._kind, self._remote)

    def _ready(self) -> Passes:
        assert self._passes
        self._passes.client.raise_new_false_calls()
        self._remote.synchronise()
        return self._passes

    def _settle(self, client: StageClient) -> None:
        self._summary = client.pipeline.close()
        client.false_calls()  # This logs the findings that came last.

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError("The model is closed. Make a new DistributedModel to go on.")
