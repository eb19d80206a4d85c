"""The parameters by which a task names a language model, and the base of the tasks that measure one."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, final

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator, model_validator

from orchestrator import Context, FileOrFolder, Input, InputError, Params, ShardedTask, Unkeyed, as_table, fingerprint
from tasks.data.tokenizers import Vocabulary
from tasks.fields import Seed, Several, about, or_its_kind
from tasks.loading.hub import HubModel, config_of, find_model, folder_of
from tasks.training.module import ModuleTraining
from tasks.training.settings import Checkpoint, Sizes, Snapshot, Training, check_kept, choose

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.loading.language_model import LanguageModel


class Ablation(Params):
    kind: Literal["random-weights", "shuffle-qk", "shuffle-qk-within-heads", "silence"]
    """Fresh weights; query and key weights shuffled, across or within heads; or heads and layers silenced."""
    seed: Seed = 0
    """Decides the fresh weights, or the shuffle."""
    layers: Several[NonNegativeInt] = []
    """For `silence`: layers, from 0, all of whose attention heads are silenced."""
    heads: list[Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]] = []
    """For `silence`: pairs of [layer, head], from 0."""

    @model_validator(mode="after")
    def _silence_names_its_parts(self) -> Self:
        if (self.kind == "silence") != bool(self.layers or self.heads):
            raise InputError("`layers` or `heads` go with `kind: silence`, which needs one of them.")
        return self

    def inapplicable(self) -> list[str]:
        return ["seed"] * (self.kind == "silence")

    def applied_to(self, model: LanguageModel) -> AbstractContextManager[None]:
        """Fresh weights are not among these: they are another model."""
        from models.ablation import shuffled_queries_and_keys, silenced_heads

        if self.kind == "random-weights":
            return nullcontext()
        if self.kind == "silence":
            heads = {layer: [head for other, head in self.heads if other == layer] for layer, _ in self.heads}
            ablation = silenced_heads(model.network, {**heads, **dict.fromkeys(self.layers)})
        else:
            ablation = shuffled_queries_and_keys(model.network, self.seed, within_heads=self.kind != "shuffle-qk")
        return model.ablated(fingerprint(self), ablation)

    def check(self, sizes: Sizes) -> None:
        if sizes.heads == 0:
            raise InputError("this model has no attention; use `random-weights`, or a transformer.")
        asked = {"layer": [*self.layers, *(pair[0] for pair in self.heads)], "head": [pair[1] for pair in self.heads]}
        for (part, numbers), count in zip(asked.items(), (sizes.layers, sizes.heads), strict=True):
            if count and max(numbers, default=0) >= count:
                raise InputError(f"there is no {part} {max(numbers)}; the model's {part}s are 0 to {count - 1}.")


class ModelTask(ShardedTask):
    """Write `measure`, and if there is much to do `parts`. An actor loads a model once, for all tasks that name it."""

    revision: Annotated[str | None, Unkeyed] = None
    """A hub model's branch, tag or commit. The workspace remembers the commit that it first stood for."""
    model: HubModel | FileOrFolder | Input
    """A name on the Hugging Face hub, a folder, or a step that trains a language model or saves one."""
    checkpoint: Checkpoint = "best"
    """For a training: best, last, all (the kept ones and the last), {epoch: N} or {step: N}."""
    precision: Literal["float32", "float64", "bfloat16", "float16"] = "float32"
    """The type that the weights are given, whatever their files hold."""
    ablation: Annotated[Ablation, or_its_kind(Ablation)] | None = None
    """Damage the model first. Its kind alone will do, as in `ablation: random-weights`."""

    def parts(self) -> Sequence[Any]:
        """Cut the work into small JSON values. Each is measured and saved by itself, on any actor."""
        return [None]

    @abstractmethod
    def measure(self, model: LanguageModel, part: Any) -> Mapping[str, Any]:
        """One part's rows by table name, each as an Arrow table, a dict of columns or a list of rows."""

    def save(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        """Save the result, given the rows of all parts. With `checkpoint: all` they begin with `step` and `epoch`."""
        for name, table in tables.items():
            context.save(name, table)

    @field_validator("model", mode="plain", json_schema_input_type=str)
    @classmethod
    def _find(cls, given: Any, info: ValidationInfo) -> Any:
        return given if isinstance(given, Input) else find_model(given, info.data.get("revision"))

    @model_validator(mode="after")
    def _checkpoint_exists(self) -> Self:
        if isinstance(self.model, Input):
            maker, training = self.model.params, self._training()
            if training.sizes() is None if training else type(maker).__module__.startswith("tasks."):
                raise InputError(
                    f"expected a step that makes a language model, but this one runs {maker.__task__.name}.",
                    field="model",
                )
            if self.revision:
                raise InputError("this is for hub models; for a step, use `checkpoint`.", field="revision")
        if training := self._training():
            check_kept(training, self.checkpoint)
        elif self.checkpoint != "best":
            raise InputError("this is for a training's snapshots; for a hub model, use `revision`.", field="checkpoint")
        return self

    def inapplicable(self) -> list[str]:
        return [] if self._training() else ["checkpoint"]

    def _training(self) -> Training | None:
        maker = self.model.params if isinstance(self.model, Input) else None
        return maker if isinstance(maker, Training) else None

    def snapshots(self) -> list[Snapshot]:
        if not isinstance(self.model, Input):
            return [Snapshot(folder_of(self.model), {})]
        if self._training():
            return choose(self.model, self.checkpoint)
        found = sorted(self.model.folder.glob("config.json")) or sorted(self.model.folder.glob("*/config.json"))
        if len(found) != 1:
            raise InputError(
                f"the step that runs {self.model.params.__task__.name} has {len(found)} models in its folder; "
                "write one there, and its tokenizer, with `save_pretrained`."
            )
        return [Snapshot(found[0].parent, {})]

    def vocabulary(self) -> Vocabulary:
        """The model's tokenizer, without loading its weights."""
        return Vocabulary.of(self.snapshots()[0].folder)

    def sizes(self) -> Sizes:
        if isinstance(self.model, Input):
            return ((training := self._training()) and training.sizes()) or Sizes()
        config = config_of(self.model) or {}
        return Sizes(
            config.get("num_hidden_layers") or config.get("n_layer"),
            0 if config.get("model_type") == "awd-lstm" else config.get("num_attention_heads") or config.get("n_head"),
            config.get("max_position_embeddings") or config.get("n_positions"),
        )

    def describe_model(self) -> str:
        if isinstance(self.model, HubModel):
            return f"{self.model.name} at {self.model.commit[:12]}"
        if isinstance(self.model, FileOrFolder):
            kind = (config_of(self.model) or {}).get("model_type")
            return f"a {kind} model from a folder, sha256 {self.model.digest[:12]}"
        training = self._training()
        return training.describe() if training else f"the model of your {self.model.params.__task__.name}"

    def check(self) -> None:
        if self.ablation and self.ablation.kind != "random-weights":
            with about("ablation"):
                self.ablation.check(self.sizes())

    def fetch(self) -> None:
        if isinstance(self.model, HubModel):
            self.model.folder()

    def flaw_in(self, result: Path) -> str | None:
        config = {} if isinstance(self.model, Input) else config_of(self.model) or {}
        lacks = config.get("attn_logit_softcapping") or config.get("model_type") == "gpt_oss"
        return "left out this model's soft cap or attention sinks" if lacks else None

    def _random_seed(self) -> int | None:
        return self.ablation.seed if self.ablation and self.ablation.kind == "random-weights" else None

    def model_key(self) -> Any:
        return [self.model, self.precision, self._random_seed()]

    @final
    def shards(self) -> list[Any]:
        parts = [part if isinstance(part, dict) else {"$part": part} for part in self.parts()]
        return [{"snapshot": number, **part} for number in range(len(self.snapshots())) for part in parts]

    @final
    def run_shard(self, model: None, shard: Any, context: Context) -> Mapping[str, Any]:
        import pyarrow as pa

        from models.cpu import tune_process
        from tasks.loading.language_model import LanguageModel

        if context.owns_process:
            tune_process(training=False)
        folder, training = self.snapshots()[shard["snapshot"]].folder, self._training()
        build = training.network if isinstance(training, ModuleTraining) else None
        loaded = context.models.get(
            fingerprint([self.model_key(), str(folder)]),
            lambda: LanguageModel(folder, self.precision, context.devices, self._random_seed(), build),
        )
        with self.ablation.applied_to(loaded) if self.ablation else nullcontext():
            tables = {name: as_table(rows) for name, rows in self.measure(loaded, shard.get("$part", shard)).items()}
        return {
            name: table.append_column("snapshot", pa.array([shard["snapshot"]] * table.num_rows, pa.int64()))
            for name, table in tables.items()
        }

    @final
    def finish(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        import pyarrow as pa

        marks, marked = pa.Table.from_pylist([snapshot.columns for snapshot in self.snapshots()]), {}
        for name, table in tables.items():
            parts = [*([marks.take(table["snapshot"])] if marks.num_columns else []), table.drop_columns("snapshot")]
            marked[name] = pa.table({column: part[column] for part in parts for column in part.column_names})
        self.save(marked, context)
