"""The parameters of the language models that `lm.train` can build."""

import json
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from orchestrator import FileOrFolder, InputError, Params, Unkeyed, fingerprint, remember, suggest
from tasks.data.tokenizers import is_masked
from tasks.fields import Probability, Several, about, check_heads, kind_alone
from tasks.loading.hub import HubModel, config_of, find_model
from tasks.training.settings import Training

_GPT2_NAMES = {"layers": "n_layer", "heads": "n_head", "width": "n_embd", "context": "n_positions"}


def _sizes_in(model: HubModel | FileOrFolder) -> str:
    if (config := config_of(model)) is None:
        raise InputError("its config.json cannot be read on this machine; make it available here.", field="pretrained")
    return json.dumps({name: config.get(name) for name in ("model_type", *_GPT2_NAMES.values())})


class Gpt2(Params):
    kind: Literal["gpt2"] = "gpt2"
    layers: PositiveInt = 12
    heads: PositiveInt = 12
    width: PositiveInt = 768
    context: Annotated[int, Field(ge=2)] = 1024
    """Tokens in a training example, and the most that the model can take."""
    dropout: Probability = 0.1
    """On embeddings, attention weights and sublayer outputs."""
    revision: Annotated[str | None, Unkeyed] = None
    """For `pretrained` on the hub: its branch, tag or commit."""
    pretrained: HubModel | FileOrFolder | None = None
    """Start from a GPT-2 on the hub or in a folder. It gives the sizes; `layers` and `context` may be smaller."""

    @field_validator("pretrained", mode="plain", json_schema_input_type=str | None)
    @classmethod
    def _found_already(cls, given: Any) -> Any:
        return given

    @model_validator(mode="before")
    @classmethod
    def _sizes_of_pretrained(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("pretrained") is None:
            return given
        with about("pretrained"):
            model = find_model(given["pretrained"], given.get("revision"))
        config = json.loads(remember(f"sizes of {fingerprint(model)}", lambda: _sizes_in(model)))
        if config.get("model_type") != "gpt2":
            raise InputError(
                f"this is a {config.get('model_type')} model; give it `kind: transformers`.", field="pretrained"
            )
        sizes = {name: config[theirs] for name, theirs in _GPT2_NAMES.items()}
        for name, most in sizes.items():
            if isinstance(size := given.get(name), int) and (
                size > most or (size < most and name in ("heads", "width"))
            ):
                raise InputError(f"the pretrained model has {most}; remove this.", field=name)
        return given | {name: given.get(name) or size for name, size in sizes.items()} | {"pretrained": model}

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        check_heads(self.heads, self.width)
        return self


class AwdLstm(Params):
    kind: Literal["awd-lstm"] = "awd-lstm"
    layers: PositiveInt = 3
    embedding: PositiveInt = 400
    """Also the width of the last layer, whose output layer is the embedding matrix."""
    width: PositiveInt = 1840
    """Of the other layers."""
    context: Annotated[int, Field(ge=2)] = 200
    """The usual length of a training window. The state is carried on, so the model can take any length."""
    splits: list[PositiveInt] = [2800, 20000, 76000]
    """Where the softmax is split, in tokens by frequency."""
    weight_drop: Probability = 0.2
    """Dropout on the recurrent matrices."""
    input_dropout: Probability = 0.01
    """This and the next two keep one mask for a whole window."""
    hidden_dropout: Probability = 0.01
    output_dropout: Probability = 0.4
    embedding_dropout: Probability = 0.0
    """Drops whole words."""
    activation_penalty: NonNegativeFloat = 0.0
    """The weight of the mean square of the last layer's outputs (alpha)."""
    change_penalty: NonNegativeFloat = 0.0
    """The weight of the mean square of their change from step to step (beta)."""

    @field_validator("splits")
    @classmethod
    def _ascending(cls, splits: list[int]) -> list[int]:
        if any(one >= other for one, other in pairwise(splits)):
            raise InputError("these must ascend; reorder them.")
        return splits


class Transformers(Params):
    kind: Literal["transformers"] = "transformers"
    type: str | None = None
    """A causal architecture, as `transformers` calls it: llama, gpt_neox, mamba, rwkv, …"""
    layers: PositiveInt | None = None
    """By default 12."""
    heads: PositiveInt | None = None
    """By default 12, if it has any."""
    width: PositiveInt | None = None
    """By default 768. The feed-forward blocks keep their usual proportion to it."""
    context: Annotated[int, Field(ge=2)] = 1024
    """Tokens in a training example, and without a `memory` the most that the model can take."""
    config: dict[str, Any] = {}
    """Other fields of the architecture's config."""
    revision: Annotated[str | None, Unkeyed] = None
    """For `pretrained` on the hub: its branch, tag or commit."""
    pretrained: HubModel | FileOrFolder | None = None
    """In place of `type` and the sizes: a model on the hub or in a folder, to go on from."""

    @field_validator("pretrained", mode="plain", json_schema_input_type=str | None)
    @classmethod
    def _find(cls, given: Any, info: ValidationInfo) -> Any:
        return find_model(given, info.data.get("revision"))

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.type) == bool(self.pretrained) or (self.pretrained and (self.layers or self.heads or self.width)):
            raise InputError("give either `type` with its sizes, or `pretrained`.")
        return self

    def sizes(self) -> dict[str, int]:
        return {"layers": self.layers or 12, "heads": self.heads or 12, "width": self.width or 768}

    def check(self, positions: int) -> None:
        """This loads `transformers`, so it waits until the job is to run."""
        from models import configs

        saved = config_of(self.pretrained) if self.pretrained else {}
        if saved is None:  # The job says why it cannot have the model.
            return
        kind = self.type or saved.get("model_type")
        if kind not in configs.TYPES or is_masked(saved):
            raise InputError(f"'{kind}' is no causal architecture; {suggest(kind, configs.TYPES)}", field="model")
        for name in (name for name in self.config if not configs.field_for(kind, name)):
            fix = suggest(name, configs.defaults_of(kind))
            raise InputError(f"the config of {kind} has no such field; {fix}", field=f"model.config.{name}")
        for name, theirs in configs.SIZES.items():
            if getattr(self, name) and not configs.field_for(kind, theirs):
                raise InputError(f"a {kind} model has no such size; remove it.", field=f"model.{name}")
        fixed = {configs.field_for(kind, theirs): f"`{name}`" for name, theirs in configs.SIZES.items()}
        for name in self.config:
            if origin := (fixed | {"vocab_size": "the corpus"}).get(configs.field_for(kind, name)):
                origin = "the pretrained model" if self.pretrained else origin
                raise InputError(f"this comes from {origin}; remove it.", field=f"model.config.{name}")
        if positions > (most := saved.get(configs.field_for(kind, "max_position_embeddings") or "") or positions):
            raise InputError(f"the pretrained model can take {most} tokens; lower it.", field="model.context")
        if not self.pretrained:
            try:
                config = configs.new_config(kind, self.sizes(), positions, 2, 0, self.config)
            except Exception as error:  # Each architecture checks its config in its own way.
                raise InputError(f"{kind} refuses this: {' '.join(str(error).split())[:300]}", field="model") from None
            if (heads := configs.field_for(kind, configs.SIZES["heads"])) and not self.config.get("head_dim"):
                with about("model"):
                    check_heads(getattr(config, heads), config.hidden_size)


class Memory(Params):
    segment: PositiveInt
    """Tokens that the model sees at once. Of the earlier ones, it has only its memory."""
    size: NonNegativeInt = 4
    """Places in memory. With 0, it forgets."""
    content: Literal["vectors", "tokens"] = "vectors"
    """The outputs at the write places, or the likeliest token at each."""
    unroll: NonNegativeInt | None = None
    """The segments that gradients go back through. By default all."""

    @property
    def positions(self) -> int:
        return self.segment + 2 * self.size


class Lora(Params):
    rank: PositiveInt = 8
    alpha: PositiveInt = 16
    """The change is scaled by alpha over rank."""
    targets: Several[str] = []
    """The names of the layers to adapt. By default all linear ones but the output layer."""


class TransformerTraining(Training):
    memory: Memory | None = None
    """Read in segments, with a memory across them."""
    lora: Lora | None = None
    """For a pretrained model: train low-rank adapters, and leave its weights."""
    activation_checkpointing: Annotated[bool, Unkeyed] = False
    """Compute each layer again in the backward pass, to save memory."""
    fsdp: Annotated[bool, Unkeyed] = False
    """Shard the weights and the optimiser's state over the workers."""


def gpt2_by_default(given: Any) -> Any:
    if not isinstance(given := kind_alone(given), dict):
        return given
    return given | {"kind": given.get("kind") or ("transformers" if given.get("type") else "gpt2")}
