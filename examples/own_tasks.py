"""One task of each kind: count words, measure them shard by shard, and fit a line to the measures."""

from collections import Counter

from orchestrator import Context, File, Input, ShardedTask, Task, TrainingTask


class Count(Task, name="my.count"):
    """Count the words of a text."""

    text: File
    shortest: int = 1
    """Shorter words are skipped."""

    def run(self, context: Context) -> None:
        words = Counter(word for word in self.text.path.read_text().split() if len(word) >= self.shortest)
        context.save("words", {"word": list(words), "count": list(words.values())})
        context.log({"distinct": len(words)})


class Pieces(ShardedTask, name="my.pieces"):
    """Count each word's tokens."""

    words: Input
    model: str

    def shards(self):
        words = self.words.table("words")["word"].to_pylist()
        return [words[start : start + 100] for start in range(0, len(words), 100)]

    def model_key(self):
        return self.model  # Jobs with the same key share what `load` returns.

    def load(self, context: Context):
        from transformers import AutoTokenizer  # Heavy imports go inside, so that `status` stays quick.

        return AutoTokenizer.from_pretrained(self.model)

    def run_shard(self, model, shard, context: Context):
        return {"pieces": [{"letters": len(word), "pieces": len(model.tokenize(word))} for word in shard]}


class Fit(TrainingTask, name="my.fit"):
    """Fit tokens per letter by gradient descent."""

    pieces: Input
    steps: int = 100

    def run(self, context: Context) -> None:
        import torch.distributed
        from safetensors.torch import load_file, save_file

        rows = self.pieces.table("pieces").to_pylist()
        own = torch.tensor([[row["letters"], row["pieces"]] for row in rows[context.rank :: context.workers]])
        state = {"slope": torch.zeros(()), "step": torch.tensor(0)}
        if context.checkpoint:
            state = load_file(context.checkpoint / "state.safetensors")
        while state["step"] < self.steps:
            gradient = ((state["slope"] * own[:, 0] - own[:, 1]) * own[:, 0]).sum() / len(rows)
            torch.distributed.all_reduce(gradient)
            state = {"slope": state["slope"] - 0.005 * gradient, "step": state["step"] + 1}
            context.log({"slope": state["slope"]}, step := int(state["step"]))
            if context.rank == 0 and step % 20 == 0:
                with context.saving_checkpoint(step) as folder:
                    save_file(state, folder / "state.safetensors")
        context.save("fit", {"slope": [float(state["slope"])]})
