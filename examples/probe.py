"""A new probe: does a model find a name easier the second time, and does that fade with the distance?"""

from orchestrator import File
from tasks.kit import ModelTask, read_rows

PAUSE = " Nothing else happened that day."


class NameRecall(ModelTask, name="my.names"):
    """The surprisal of each name's first and second mention. `model`, `revision` and `ablation` come with the base."""

    names: File
    """A table with the columns name and origin."""
    pauses: list[int] = [0, 4]
    """Numbers of sentences between the two mentions."""

    def parts(self):
        return self.pauses  # Each part is saved as it ends, and several actors can share them.

    def measure(self, model, part):
        people = [row.cells for row in read_rows(self.names.path, ["name", "origin"])]
        texts, spans = [], []
        for person in people:
            name = person["name"]
            texts.append(text := f"The letter came from {name}.{PAUSE * part} I wrote back to {name}.")
            spans.append([(start, start + len(name)) for start in (text.index(name), text.rindex(name))])
        rows = [
            person | {"pauses": part, "mention": mention, "surprisal": bits}
            for person, both in zip(people, model.surprisal(texts, spans), strict=True)
            for mention, bits in zip(["first", "second"], both, strict=True)
        ]
        return {"mentions": rows}
