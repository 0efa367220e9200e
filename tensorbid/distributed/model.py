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
from node.net.places import LOOPBACK
from node.poster.stages.interface import Marketplace
from node.poster.stages.model.client import FalseCalls, ModelSplit, StageClient
from node.poster.stages.model.mirror import Mirror
from node.poster.stages.model.passes import Passes
from node.poster.stages.model.remote_tensors import RemoteTensors
from node.poster.stages.model.saving import save, state_of
from node.poster.stages.model.sources import ModelSource, open_source, pretrained_in
from node.poster.stages.model.traced import TracedModel
from tensorbid.distributed.fused import take_fused_steps
from tensorbid.distributed.interop import (
    frozen_matrices,
    suits_trainer,
    warn_if_untrainable,
    with_signature,
)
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

        It escrows `budget` tokens without asking: here for a causal language model that only
        answers, and otherwise at its first call. `config` changes a Hugging Face config.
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
        self._at_close = ExitStack()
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
            self._stand_for(open_source(model, module, config), training)
            # A model that is to be trained waits, since it may still be given adapters.
            if not training:
                self._hire_language()
            exits.pop_all()
        self.__dict__["forward"] = with_signature(self.forward, self._mirror.module.forward)
        if training:
            self._at_close.callback(take_fused_steps(self))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kind = self._kind
        # A trace under the caller's autocast would hold types that the stages do not compute in.
        with self._remote.lock, torch.autocast("cpu", enabled=False):
            self._require_open()
            self._follow_changes()
            if self.training and not self._remote.is_training:
                warn_if_untrainable(kwargs)
            if not isinstance(kind, TracedModel):
                self._hire_language()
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

    def activation_checkpointing_enable(self, *_: object, **__: object) -> None:
        """Do nothing. It changes no result, and the stages decide what they keep."""

    gradient_checkpointing_enable = activation_checkpointing_enable

    def generate(self, inputs: Any = None, generation_config: Any = None, **options: Any) -> Any:
        from node.web.inference.generation import generate

        return generate(self.decoder(), inputs, generation_config, **options)

    def decoder(self) -> "StageDecoder":
        """Return a decoder that extends sequences, with their KV caches on the stages."""
        self._require_open()
        self._hire_language()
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
        self._hire_language()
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
        self._at_close.callback(api.close)
        return api

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        """Return ordinary tensors under the model's own keys, once their audit has passed."""
        if keep_vars:
            return super().state_dict(destination=destination, prefix=prefix, keep_vars=True)
        keys = self._mirror.state_keys()
        state = OrderedDict() if destination is None else destination
        # A `PeftModel` asks for everything to save its adapters, and the base may not fit here.
        left = frozen_matrices(self._mirror) if prefix else {}
        with self._remote.lock:
            tensors = state_of(self._remote, {k: n for k, n in keys.items() if k not in left})
            self._remote.require_audited()
        state.update({prefix + key: (left if key in left else tensors)[key] for key in keys})
        return state

    def save_pretrained(
        self, folder: AnyPath, *, state_dict: None = None, is_main_process: bool = True
    ) -> None:
        """Write a Hugging Face or PEFT model's standard folder, or model.safetensors for any other.

        `transformers.Trainer` passes the other arguments.
        """
        if state_dict is not None:
            raise InputError("A DistributedModel saves its own weights. Leave out state_dict.")
        if is_main_process:
            with self._remote.lock:
                save(self._remote, self._mirror, Path(folder).expanduser())

    @property
    def job(self) -> str | None:
        """The job's id, once miners are hired. Asking for it hires those of a language model."""
        self._hire_language()
        return self._passes.client.pipeline.job if self._passes else None

    @property
    def placement(self) -> dict[str, int]:
        """The stage of each parameter and buffer, once miners are hired, as for `job`."""
        self._hire_language()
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

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`Trainer` and `peft` tell from a model's class what its labels are and how to save it."""
        mirror = self.__dict__.get("_mirror")
        return type(mirror.module if mirror and suits_trainer(mirror.module) else self)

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
            self._at_close.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if (mirror := self.__dict__.get("_mirror")) and mirror.has_setting(name):
            return getattr(mirror.module, name)
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not mirror or name.startswith("__") or pretrained_in(mirror.module) is None:
                raise
        return getattr(mirror.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Pass a new value for one of the model's own attributes on to the model."""
        if (mirror := self.__dict__.get("_mirror")) and mirror.has_setting(name):
            setattr(mirror.module, name, value)
        elif name == "peft_config":  # `peft` sets this once it has put adapters into the layers.
            self._adopt_adapters(value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._mirror.has_setting(name):
            delattr(self._mirror.module, name)
        else:
            super().__delattr__(name)

    def __getstate__(self) -> Any:
        raise InputError("A DistributedModel cannot be copied or pickled. Use its state_dict().")

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """Do nothing, so that a script's `model.to(device)` fetches no weights."""
        if fn(torch.zeros(0)).dtype != torch.float32:
            raise InputError("A DistributedModel computes in float32. Leave its dtype as it is.")
        return self

    def _stand_for(self, source: ModelSource, training: bool) -> None:
        self._remote = RemoteTensors(source, training)
        self._mirror = Mirror(self._remote)
        self._adopt_layers()
        self._kind = self._choose_kind()
        self._follow_changes()
        if (pretrained := pretrained_in(source.module)) is not None:
            self.__dict__["name_or_path"] = pretrained.name_or_path  # `peft` looks only here.

    def _adopt_adapters(self, configs: Any) -> None:
        if self._passes or self._is_closed:
            raise InputError(
                "The miners were hired for a model without these adapters. Make a new "
                "DistributedModel with training=True, and add them before it is first used."
            )
        self._mirror.module.peft_config = configs
        self._stand_for(self._mirror.as_source(), self._remote.is_training)
        self._mirror.module.peft_config = configs  # The wrapper goes on changing this very one.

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
            self._kind.validate()

    def _choose_kind(self) -> "LanguageModel | TracedModel":
        source = self._remote.source
        if pretrained_in(source.module) is not None:
            from node.poster.stages.model.language import language_of

            if language := language_of(source, self._mirror):
                return language
        return TracedModel(self._remote, self._mirror)

    def _hire_language(self) -> None:
        """Hire a language model's miners, unless that is done. A traced model needs a call."""
        kind = self._kind
        if self._passes or self._is_closed or isinstance(kind, TracedModel):
            return
        with self._remote.lock, rewording(WORDING):
            if self._passes is None:
                offers = self._market.offered_memory()
                self._hire(kind.split(offers, self._stages, self._replicas, self._remote))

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
