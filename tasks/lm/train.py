"""`lm.train`: a transformer, an LSTM or any causal architecture, trained on a corpus."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    model_validator,
)

from orchestrator import Context, Input, InputError, made_by
from tasks.lm.architectures import AwdLstm, Gpt2, Transformers, TransformerTraining, gpt2_by_default
from tasks.lm.corpus import Corpus
from tasks.loading.hub import HubModel, config_of
from tasks.training.settings import Sizes

if TYPE_CHECKING:
    from tasks.training.trainee import Trainee

FINE_TUNING_RATE = 2e-5


class Train(TransformerTraining, name="lm.train", version=1, tables=["history"]):
    """Train a language model."""

    corpus: Annotated[Input, made_by("lm.corpus", "recall.corpus")]
    """The step that tokenized the text, or generated the examples."""
    model: Annotated[
        Gpt2 | AwdLstm | Transformers,
        Field(discriminator="kind"),
        BeforeValidator(gpt2_by_default, json_schema_input_type=str | Gpt2 | AwdLstm | Transformers),
    ] = Gpt2()
    """`kind: gpt2`, `kind: awd-lstm` or `kind: transformers`, with its sizes."""
    learning_rate: PositiveFloat = 3e-4
    """Adam's rate at the end of the warm-up. For a pretrained model the default is 2e-5, or 2e-4 with `lora`."""

    fixed = ("corpus", "model", "memory", "lora")

    @model_validator(mode="after")
    def _model_fits(self) -> Self:
        for name in ("memory", "lora", "activation_checkpointing", "fsdp"):
            if getattr(self, name) and isinstance(self.model, AwdLstm):
                raise InputError("this is for transformers; remove it.", field=name)
        if self.lora and not self.starts_trained():
            raise InputError("this is for a model that is `pretrained`; remove it.", field="lora")
        return self

    def check(self) -> None:
        super().check()
        model, longest = self.model, getattr(self.corpus.params, "longest", lambda: 0)()
        positions = self.memory.positions if self.memory else model.context
        if isinstance(model, Transformers):
            model.check(positions)
        elif (
            isinstance(model, Gpt2)
            and model.pretrained
            and positions > (config_of(model.pretrained) or {}).get("n_positions", positions)
        ):
            raise InputError(
                "with the memory on both sides, this is more than the model takes; lower it.", field="memory"
            )
        if self.memory and self.memory.size and self.memory.segment >= (length := longest or model.context):
            raise InputError(
                f"an example has {length} tokens, so the memory would never be written; lower it.",
                field="memory.segment",
            )
        if longest > model.context and not (self.memory or isinstance(model, AwdLstm)):
            raise InputError(f"the corpus has examples of {longest} tokens; raise it.", field="model.context")

    @model_validator(mode="after")
    def _corpus_fits(self) -> Self:
        corpus = self.corpus.params
        if not isinstance(corpus, Corpus):
            if self.starts_trained():
                raise InputError("these examples have tokens of their own; train a fresh model on them.", field="model")
            return self
        if not corpus.has("train"):
            raise InputError("this corpus has no `train` text; add it.", field="corpus")
        if self.patience and not corpus.has("valid"):
            raise InputError(
                "early stopping needs a corpus with `valid` text; add that, or remove this.", field="patience"
            )
        if self.starts_trained() and not corpus.tokenizer.name:
            raise InputError(
                "pretrained weights need their own tokenizer; give the corpus `tokenizer: {name: …}`.",
                field="model.pretrained",
            )
        return self

    @model_validator(mode="after")
    def _gentle_with_pretrained(self) -> Self:
        """Set behind pydantic's back, so that they still count as not given."""
        for name in self.former_defaults():
            if name == "learning_rate":
                vars(self)[name] = FINE_TUNING_RATE * (10 if self.lora else 1)
            else:
                vars(self)["schedule"] = schedule = self.schedule.model_copy()
                vars(schedule)["warmup"] = "auto"
        return self

    def former_defaults(self) -> dict[str, Any]:
        given = {*self.model_fields_set, *(f"schedule.{name}" for name in self.schedule.model_fields_set)}
        former = {"learning_rate": 3e-4, "schedule.warmup": 0} if self.starts_trained() else {}
        return {name: value for name, value in former.items() if name not in given}

    def sizes(self) -> Sizes:
        model = self.model
        if isinstance(model, AwdLstm):
            return Sizes(model.layers, 0)
        return Sizes(model.layers, model.heads, None if self.memory else model.context)

    def describe(self) -> str:
        source, model = getattr(self.corpus.params, "source", "generated"), self.model
        text = "toy text generated by rule" if source == "generated" else source or "your text"
        name: str = model.kind
        if isinstance(model, Transformers):
            name = model.type or getattr(model.pretrained, "name", "a pretrained model")
        name += f" of depth {model.layers} and width {model.width}" * bool(model.layers and model.width)
        if memory := self.memory:
            name += f", in segments of {memory.segment} with {memory.size} {memory.content} of memory"
        return f"{name}, trained on {text}"

    def served_model(self) -> tuple[str, str]:
        return "tasks.loading.language_model", "weights/best"

    def starts_trained(self) -> bool:
        return not isinstance(self.model, AwdLstm) and self.model.pretrained is not None

    def fetch(self) -> None:
        if not isinstance(self.model, AwdLstm) and isinstance(self.model.pretrained, HubModel):
            self.model.pretrained.folder()

    def run(self, context: Context) -> None:
        from tasks.training.loop import train

        train(lambda: self.trainee(context.device), self, context)

    def trainee(self, device: str) -> "Trainee":
        model, corpus = self.model, self.corpus.folder
        if not isinstance(model, AwdLstm):
            from tasks.lm.transformer import TransformerTrainee

            return TransformerTrainee(model, corpus, self, device)
        from tasks.lm.lstm import LstmOnExamples, LstmTrainee

        return (LstmTrainee.build if isinstance(self.corpus.params, Corpus) else LstmOnExamples)(model, corpus, self)
