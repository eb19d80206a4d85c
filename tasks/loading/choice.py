"""The parameters by which a task names a language model, and the base of the tasks that measure one."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, final

from pydantic import ValidationInfo, field_validator, model_validator

from orchestrator import Context, FileOrFolder, Input, InputError, ShardedTask, Unkeyed, as_table, fingerprint
from tasks.data.tokenizers import Vocabulary, is_masked
from tasks.fields import about, or_its_kind
from tasks.loading.ablation import CONTROLS, Ablation
from tasks.loading.hub import HubModel, config_of, find_model, folder_of
from tasks.training.module import ModuleTraining
from tasks.training.settings import Checkpoint, Sizes, Snapshot, Training, check_kept, choose

if TYPE_CHECKING:
    import pyarrow as pa

    from tasks.loading.language_model import LanguageModel


_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")


class ModelTask(ShardedTask):
    """Write `measure`, and if there is much to do `parts`. An actor loads a model once, for all tasks that name it."""

    revision: Annotated[str | None, Unkeyed] = None
    """A hub model's branch, tag or commit. The workspace remembers the commit that it first stood for."""
    model: HubModel | FileOrFolder | Input
    """A name on the Hugging Face hub, a folder, or a step that trains a language model or saves one."""
    checkpoint: Checkpoint = "best"
    """For a training: best, last, all (the kept ones and the last), {epoch: N} or {step: N}."""
    precision: Literal["float32", "float64", "bfloat16", "float16"] = "float32"
    """The type that the weights are given, whatever their files hold. A transformer's logits have at least float32."""
    ablation: Annotated[Ablation, or_its_kind(Ablation)] | None = None
    """Damage the model first. Its kind alone will do, as in `ablation: random-weights`."""

    takes_masked: ClassVar[bool] = False
    """Whether `measure` can do with a masked model, such as BERT."""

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
            next((config[name] for name in _HEADS if config.get(name)), 0 if config else None),
            None if self.has_memory() else config.get("max_position_embeddings") or config.get("n_positions"),
        )

    def has_memory(self) -> bool:
        """Across segments."""
        if isinstance(self.model, Input):
            return bool(getattr(self.model.params, "memory", None))
        return bool((config_of(self.model) or {}).get("segment_memory"))

    def carries_state(self) -> bool:
        """Whether it reads a text of any length in one go, as an LSTM does."""
        path = self.snapshots()[0].folder / "config.json"
        config = json.loads(path.read_bytes()) if path.exists() else {}
        return config.get("model_type") == "awd-lstm" or bool(config.get("segment_memory"))

    def describe_model(self) -> str:
        if isinstance(self.model, HubModel):
            return f"{self.model.name} at {self.model.commit[:12]}"
        if isinstance(self.model, FileOrFolder):
            kind = (config_of(self.model) or {}).get("model_type")
            return f"a {kind} model from a folder, sha256 {self.model.digest[:12]}"
        training = self._training()
        return training.describe() if training else f"the model of your {self.model.params.__task__.name}"

    def check(self) -> None:
        if not (self.takes_masked or isinstance(self.model, Input)) and is_masked(config_of(self.model) or {}):
            raise self._needs_causal()
        if self.ablation:
            with about("ablation"):
                self.ablation.check(self.sizes())
        if (
            self.ablation
            and self.ablation.kind in CONTROLS
            and not getattr(self._training(), "memory", not isinstance(self.model, HubModel))
        ):
            raise InputError("this is for a model with a memory across segments; remove it.", field="ablation")
        other = self.ablation.scores.params if self.ablation and self.ablation.scores else self
        if (
            isinstance(other, ModelTask)
            and len({fingerprint([each.model, each.checkpoint, each._random_seed()]) for each in (self, other)}) > 1
        ):
            raise InputError("those are the heads of another model or checkpoint; name the same.", field="ablation")

    def _needs_causal(self) -> InputError:
        problem = f"this is a masked model, which sees the words after a word; {self.__task__.name} needs a causal one."
        return InputError(problem, field="model")

    def fetch(self) -> None:
        if isinstance(self.model, HubModel):
            self.model.folder()

    def flaw_in(self, result: Path) -> str | None:
        is_lstm = getattr(getattr(self._training(), "model", None), "kind", None) == "awd-lstm"
        config = {} if isinstance(self.model, Input) else config_of(self.model) or {}
        if self.precision in ("bfloat16", "float16") and not (is_lstm or config.get("model_type") == "awd-lstm"):
            return f"rounded the logits to {self.precision}"
        lacks = config.get("attn_logit_softcapping") or config.get("model_type") == "gpt_oss"
        return "left out this model's soft cap or attention sinks" if lacks else None

    def _random_seed(self) -> int | None:
        return self.ablation.seed if self.ablation and self.ablation.kind == "random-weights" else None

    def model_key(self) -> Any:
        return [self.model, self.precision, self._random_seed()]

    @final
    def shards(self) -> list[Any]:
        if not self.takes_masked and self.vocabulary().mask is not None:
            raise self._needs_causal()
        parts = [part if isinstance(part, dict) else {"$part": part} for part in self.parts()]
        return [{"snapshot": number, **part} for number in range(len(self.snapshots())) for part in parts]

    @final
    def run_shard(self, model: None, shard: Any, context: Context) -> Mapping[str, Any]:
        import pyarrow as pa

        from models.cpu import tune_process
        from tasks.loading.language_model import LanguageModel

        if context.owns_process:
            tune_process(training=False)
        snapshot, training = self.snapshots()[shard["snapshot"]], self._training()
        folder = snapshot.folder
        build = training.network if isinstance(training, ModuleTraining) else None
        loaded = context.models.get(
            fingerprint([self.model_key(), str(folder)]),
            lambda: LanguageModel(folder, self.precision, context.devices, self._random_seed(), build),
        )
        with self.ablation.applied_to(loaded, snapshot.columns.get("step")) if self.ablation else nullcontext():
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
        if self.ablation and (top := self.ablation.top_among_random(self.snapshots()[-1].columns.get("step"))):
            context.note(f"{top} of these random heads are top heads, since those fill over half of their layers.")


def with_trainings_corpus(given: Any) -> Any:
    """For a validator: the given parameters, with `corpus` by default that of the training which is their `model`."""
    trained = getattr(given.get("model"), "params", None) if isinstance(given, dict) else None
    corpus = getattr(trained, "corpus", None)
    return given | {"corpus": given.get("corpus") or corpus} if corpus else given
