"""The parameters of the language models that `lm.train` can build."""

import json
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from orchestrator import FileOrFolder, InputError, Params, Unkeyed, fingerprint, remember
from tasks.fields import Probability, about, check_heads, kind_alone
from tasks.loading.hub import HubModel, config_of, find_model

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
                f"this is a {config.get('model_type')} model; name one with GPT-2's architecture.", field="pretrained"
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


def gpt2_by_default(given: Any) -> Any:
    given = kind_alone(given)
    return given | {"kind": given.get("kind") or "gpt2"} if isinstance(given, dict) else given
