"""`mt.train`: the encoder-decoder, with or without working memory. The defaults are the paper's."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from orchestrator import Context, Formerly, Input, InputError, Params, made_by
from tasks.fields import Probability, check_heads, or_its_kind
from tasks.mt.corpus import Corpus
from tasks.training.settings import Schedule, ScheduleKind, Training

if TYPE_CHECKING:
    from tasks.mt.trainee import TranslationTrainee

PAPER_WARMUP = 4000
PAPER_EPOCH_STEPS = 600
"""Somewhat fewer than its smallest corpus has."""


class Model(Params):
    layers: PositiveInt = 4
    """In the encoder, and again in the decoder."""
    heads: PositiveInt = 8
    width: PositiveInt = 128
    feed_forward: PositiveInt = 512
    dropout: Probability = 0.1
    """On embeddings and sublayer outputs."""
    pre_norm: bool = False
    """Normalise before each sublayer, and not after it."""
    tied: bool | Literal["all"] = False
    """Use the target embeddings as the output layer; with `all`, for the source too."""
    encoder_memory: NonNegativeInt = 0
    """[mem] tokens before the source."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        check_heads(self.heads, self.width)
        return self


class WarmedSchedule(Schedule):
    kind: ScheduleKind = "inverse-sqrt"
    """After the warm-up the rate falls with the root of the step, stays, falls to 0 along a cosine, or drops."""
    warmup: Annotated[NonNegativeInt | Literal["auto"], Formerly(PAPER_WARMUP)] = "auto"
    """Steps in which the rate rises. `auto` is the paper's 4000 where an epoch has 600 steps, or else four epochs."""


class WriteSchedule(Params):
    after: NonNegativeInt = 0
    """Target tokens before the first write."""
    every: NonNegativeInt = 1
    """Target tokens between writes; with 0 the memory fills at once."""


class Memory(Params):
    size: NonNegativeInt = 10
    """Tokens at most. 0 is the baseline."""
    layout: Literal["mixed", "leading"] = "mixed"
    """Among the target tokens, or in slots before the start token."""
    content: Literal["nucleus", "different", "constant", "random"] = "nucleus"
    """Sampled from the nucleus, or the best token not yet in memory. As controls: always [mem], or any token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.9
    """For `nucleus`."""
    schedule: WriteSchedule | None = None
    """For `mixed`: write at fixed places. By default the flag decides, which gets no gradient."""

    @model_validator(mode="after")
    def _schedule_is_for_mixed(self) -> Self:
        if self.schedule and self.layout == "leading":
            raise InputError("leading slots have their places already; remove this.", field="schedule")
        return self

    def inapplicable(self) -> list[str]:
        return ["top_p"] * (self.content != "nucleus") if self.size else ["layout", "content", "top_p", "schedule"]


class Train(Training, name="mt.train", version=1, tables=["history"]):
    """Train a translation model."""

    corpus: Annotated[Input, made_by("mt.corpus")]
    """The step that prepared the pairs."""
    model: Model = Model()
    memory: Memory = Memory(size=0)
    """The decoder's working memory. Left out there is none; given, its size is 10 unless it says otherwise."""
    label_smoothing: Probability = 0.0
    epochs: NonNegativeInt = 20
    """In total, those of `continue_from` included. 0 gives the initialised model."""
    batch_size: PositiveInt = 64
    """Sentence pairs in a step, over all workers."""
    batch_tokens: PositiveInt | None = None
    """In its place: about so many target tokens in a step."""
    bpe_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance that a subword is split into the two that it was merged from, anew in each epoch."""
    best_by: Annotated[Literal["bleu", "loss"], Formerly("loss")] = "bleu"
    """What `best` and `patience` go by. For `bleu`, each validation also translates greedily."""
    learning_rate: PositiveFloat | None = None  # type: ignore[assignment]
    """Adam's rate at the end of the warm-up. By default (width × warm-up) ** -0.5; less on a small corpus."""
    schedule: Annotated[WarmedSchedule, or_its_kind(WarmedSchedule), Formerly(WarmedSchedule(warmup=PAPER_WARMUP))] = (
        WarmedSchedule()
    )
    """How the rate changes."""
    betas: Annotated[list[Probability], Field(min_length=2, max_length=2)] = [0.9, 0.98]
    """Adam's two decay rates."""
    epsilon: PositiveFloat = 1e-9
    """Adam's epsilon."""
    clip: NonNegativeFloat = 0.0
    """The largest norm of the gradient; 0 for no clipping."""

    batching = ("batch_size", "batch_tokens", "bpe_dropout")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        corpus = self.corpus.params
        if self.patience and isinstance(corpus, Corpus) and not corpus.has("valid"):
            raise InputError("this needs a corpus with `valid` pairs; add them, or remove this.", field="patience")
        if self.model.tied == "all" and isinstance(corpus, Corpus) and not corpus.shared_vocabulary:
            raise InputError(
                "this needs one vocabulary; give the corpus `shared_vocabulary: true`.", field="model.tied"
            )
        if self.learning_rate is None and not self.schedule.warmup:
            raise InputError(
                "without a warm-up there is no default; add it, or give the schedule a `warmup`.", field="learning_rate"
            )
        return self

    def peak_rate(self, warmup: int) -> float:
        if self.learning_rate:
            return self.learning_rate
        if self.schedule.warmup == "auto" and warmup < PAPER_WARMUP:  # Reached so early, the paper's is too high.
            return float((self.model.width * PAPER_WARMUP) ** -0.5 / 2)
        return float((self.model.width * warmup) ** -0.5)

    def warmup_steps(self, epoch_steps: int) -> int:
        if self.schedule.warmup != "auto":
            return self.schedule.warmup
        return PAPER_WARMUP if epoch_steps >= PAPER_EPOCH_STEPS else 4 * epoch_steps

    def former_defaults(self) -> dict[str, Any]:
        former: dict[str, Any] = {} if "warmup" in self.schedule.model_fields_set else {"schedule.warmup": PAPER_WARMUP}
        return former | ({} if "best_by" in self.model_fields_set else {"best_by": "loss"})

    def served_model(self) -> tuple[str, str]:
        return "tasks.mt.model", "weights/best"

    def has_same_objective(self, earlier: Self) -> bool:
        return (self.memory, self.best_by) == (earlier.memory, earlier.best_by)

    def cost(self, validation: Mapping[str, float]) -> tuple[float, ...]:
        """The loss decides where BLEU is equal, as it is at first: 0."""
        loss = super().cost(validation)
        return (-validation["valid_bleu"], *loss) if self.best_by == "bleu" else loss

    def inapplicable(self) -> list[str]:
        return super().inapplicable() + ["batch_size"] * bool(self.batch_tokens)

    def run(self, context: Context) -> None:
        from tasks.training.loop import train

        train(self.trainee, self, context)

    def trainee(self) -> "TranslationTrainee":
        from models.translation.memory import MemoryRule
        from tasks.mt.trainee import Recipe, TranslationTrainee

        memory = self.memory
        schedule = (memory.schedule.after, memory.schedule.every) if memory.schedule else None
        rule = MemoryRule(memory.size, memory.layout == "leading", memory.content, memory.top_p, schedule)
        recipe = Recipe(**{each.name: getattr(self, each.name) for each in fields(Recipe)})
        return TranslationTrainee(self.corpus.folder, self.model.model_dump(), rule, recipe)
