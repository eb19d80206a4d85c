"""A recurrent language model of one's own. The kit trains and resumes it, and any scoring task can then take it."""

from orchestrator import Input
from tasks.kit import ModuleTraining, Windows, vocabulary_size


class Gru(ModuleTraining, name="my.gru"):
    """Train a GRU. `epochs`, `learning_rate`, `keep`, `continue_from` and the rest come with the base."""

    corpus: Input
    """A step that runs lm.corpus. Its tokenizer is saved with the weights."""
    width: int = 64
    context: int = 36

    def network(self):
        from torch import nn  # Heavy imports go inside, so that `status` stays quick.

        class Network(nn.Module):
            def __init__(self, words, width):
                super().__init__()
                self.embedding = nn.Embedding(words, width)
                self.dropout = nn.Dropout(0.1)
                self.gru = nn.GRU(width, width, batch_first=True)
                self.output = nn.Linear(width, words)

            def forward(self, tokens):  # (batch, length) to (batch, length, words)
                return self.output(self.gru(self.dropout(self.embedding(tokens)))[0])

        return Network(vocabulary_size(self.corpus), self.width)

    def examples(self, split):
        return Windows(self.corpus, split, self.context)

    def loss(self, network, batch):
        from torch.nn.functional import cross_entropy

        return cross_entropy(network(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
