"""A batch of decoder sequences that grow token by token, with their memories."""

from collections.abc import Sequence

import torch
from torch import Tensor

from models.translation.memory import MemoryRule, Seeds
from models.translation.network import Encoded, Translator
from models.translation.steps import Steps
from models.translation.tokens import START


class DecoderState:
    """Each row has its own length, so that any subset of rows can take a step."""

    def __init__(
        self,
        network: Translator,
        rule: MemoryRule,
        source: Encoded,
        seeds: Seeds,
        most_targets: int,
        *,
        hide_memory: bool = False,
        given_memory: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """`most_targets` counts the start token. The last two arguments are the test-time controls."""
        self._network, self._rule, self._seeds = network, rule, seeds
        self._hide_memory = hide_memory
        rows, device, room = len(seeds), network.device, most_targets + rule.size
        self.tokens = torch.zeros(rows, room, dtype=torch.long, device=device)
        self.flags = torch.zeros(rows, room, dtype=torch.bool, device=device)
        self.memory = torch.zeros(rows, rule.size, dtype=torch.long, device=device)
        self.lengths, self.written = (torch.zeros(rows, dtype=torch.long, device=device) for _ in range(2))
        self.hidden = network.output.weight.new_zeros(rows, network.config.width)
        """The decoder's output at each row's last token."""
        self._given = (
            None
            if given_memory is None
            else torch.tensor(
                [[each[slot % len(each)] for slot in range(rule.size)] for each in given_memory], device=device
            )
        )
        self._steps = Steps(network, source, room)

        everyone, in_memory = torch.arange(rows, device=device), torch.full((rows,), bool(rule.lead), device=device)
        self.append(everyone, torch.full_like(everyone, rule.first_token()), in_memory)
        if rule.lead:
            for _ in range(rule.lead - 1):
                self.append(everyone, self.memory_tokens(everyone), in_memory)
            self.append(everyone, torch.full_like(everyone, START), ~in_memory)

    @property
    def emitted(self) -> Tensor:
        """Target tokens after the start token."""
        return self.lengths - self.written - 1

    def writes(self, rows: Tensor) -> Tensor:
        """Which of these rows put their next token into memory."""
        return self._rule.writes(self._network.flags_memory(self.hidden[rows]), self.written[rows], self.emitted[rows])

    def memory_tokens(self, rows: Tensor) -> Tensor:
        if self._given is not None:
            return self._given[rows, self.written[rows]]
        logits = self._network.output(self.hidden[rows]) if self._rule.needs_logits else None
        return self._rule.choose(
            logits, self.memory[rows], self._seeds[rows.cpu().numpy()], self._network.config.target_vocabulary
        )

    def record(self, rows: Tensor, tokens: Tensor, flags: Tensor) -> None:
        """Add a token to each of these rows without running the network, which `read` then does."""
        self.tokens[rows, self.lengths[rows]] = tokens
        self.flags[rows, self.lengths[rows]] = flags
        self.lengths[rows] += 1
        writers = rows[flags]
        self.memory[writers, self.written[writers]] = tokens[flags]
        self.written[writers] += 1

    def read(self, rows: Tensor) -> None:
        """Run the network on the last token of each of these rows, which are in ascending order."""
        if not len(rows):
            return
        at = self.lengths[rows] - 1
        keys = torch.arange(int(at.max()) + 1, device=at.device)
        sees = self._rule.sees(at[:, None], keys)  # (rows, keys)
        if self._hide_memory:
            sees &= ~self.flags[rows, : len(keys)] | (keys == at[:, None])
        last = self.tokens[rows, at], self.flags[rows, at]
        inputs = self._network.decoder_inputs(*last, at, blank_memory=self._hide_memory)
        self.hidden[rows] = self._steps.take(rows, inputs, at, sees).to(self.hidden.dtype)

    def append(self, rows: Tensor, tokens: Tensor, flags: Tensor) -> None:
        self.record(rows, tokens, flags)
        self.read(rows)

    def copy_rows(self, into: Tensor, origins: Tensor) -> None:
        """Make some rows copies of others that have the same source."""
        for values in (self.tokens, self.flags, self.memory, self.lengths, self.written, self.hidden):
            values[into] = values[origins]
        self._steps.copy_rows(into, origins, int(self.lengths.max()))
