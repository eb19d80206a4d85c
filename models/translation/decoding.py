"""Decoding step by step over a KV cache, for a batch whose rows write to memory at different times."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from models.cpu.dropout import dropout
from models.translation import START
from models.translation.memory import MemoryRule, Seeds
from models.translation.network import EncoderOutput, Layer, Translator


class _Product:
    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        self._bias, self._weight = layer.bias.to(dtype), layer.weight.T.contiguous().to(dtype)

    def __call__(self, values: Tensor) -> Tensor:
        return torch.addmm(self._bias, values, self._weight)


class _CachedLayer:
    def __init__(self, layer: Layer, source: Tensor, room: int) -> None:
        self._source = source.transpose(0, 1).contiguous()  # (rows, 2, heads, source, head width)
        self.cache = source.new_zeros(*self._source.shape[:3], room, source.shape[4])
        self._own_in, self._own_out, self._cross_query, self._cross_out, self._expand, self._contract = (
            _Product(each, source.dtype)
            for each in (layer.own_in, layer.own_out, layer.cross_query, layer.cross_out, layer.expand, layer.contract)
        )
        self._norms: list[Callable[[Tensor], Tensor]] = [each.forward for each in layer.norms]
        self._pre_norm = layer.config.pre_norm

    def _before(self, number: int, values: Tensor) -> Tensor:
        return self._norms[number](values) if self._pre_norm else values

    def _after(self, number: int, values: Tensor, change: Tensor, kept: Tensor) -> Tensor:
        values = torch.addcmul(values, change, kept[number])
        return values if self._pre_norm else self._norms[number](values)

    def _attend(self, queries: Tensor, keys_values: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
        keys, contents = (keys_values if len(rows) == len(keys_values) else keys_values.index_select(0, rows)).unbind(1)
        return scaled_dot_product_attention(queries.view(*keys.shape[:2], 1, -1), keys, contents, mask).flatten(1)

    def step(self, values: Tensor, rows: Tensor, at: Tensor, masks: tuple[Tensor, Tensor], kept: Tensor) -> Tensor:
        """`masks` are over the row's own keys and the source's. `kept` has the dropout of the three sublayers."""
        parts = self._own_in(self._before(0, values)).view(len(rows), 3, self.cache.shape[2], -1)
        self.cache[rows, :, :, at] = parts[:, 1:]
        mixed = self._attend(parts[:, 0], self.cache[:, :, :, : masks[0].shape[3]], rows, masks[0])
        values = self._after(0, values, self._own_out(mixed), kept)
        mixed = self._attend(self._cross_query(self._before(1, values)), self._source, rows, masks[1])
        values = self._after(1, values, self._cross_out(mixed), kept)
        return self._after(2, values, self._contract(self._expand(self._before(2, values)).relu_()), kept)


class Steps:
    def __init__(self, network: Translator, source: EncoderOutput, room: int) -> None:
        """`room` is the most tokens that a row will have."""
        self._network = network
        self._layers = [
            _CachedLayer(layer, keys_values, room)
            for layer, keys_values in zip(network.decoder_layers(), source.keys_values, strict=True)
        ]
        self._source_mask = self._additive(source.mask)

    def _additive(self, mask: Tensor) -> Tensor:
        """Attention would otherwise convert it in every layer."""
        return self._layers[0].cache.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)

    def take(self, rows: Tensor, inputs: Tensor, at: Tensor, sees: Tensor) -> Tensor:
        """(rows, width) to the same. Rows ascend; `at` has their positions, and `sees` (rows, keys) their masks."""
        network, masks = self._network, (self._additive(sees[:, None, None]), self._source_mask[rows])
        kept = dropout(inputs.new_ones(len(self._layers), 3, *inputs.shape), network.config.dropout, network.training)
        for layer, own in zip(self._layers, kept, strict=True):
            inputs = layer.step(inputs, rows, at, masks, own)
        hidden: Tensor = network.decoder_norm(inputs)
        return hidden

    def copy_rows(self, into: Tensor, origins: Tensor, length: int) -> None:
        for layer in self._layers:
            used = layer.cache[:, :, :, :length]
            used[into] = used[origins]


class DecoderState:
    """Each row has its own length, so that any subset of rows can take a step."""

    def __init__(
        self,
        network: Translator,
        rule: MemoryRule,
        source: EncoderOutput,
        seeds: Seeds,
        most_targets: int,
        *,
        hide_memory: bool = False,
        given_memory: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """`most_targets` counts the start token. The last two arguments are the test-time controls."""
        self._network, self._rule = network, rule
        self._seeds = torch.from_numpy(seeds.astype("int64")).to(network.device)
        self._hide_memory = hide_memory
        rows, device, room = len(seeds), network.device, most_targets + rule.size
        self.tokens = torch.zeros(rows, room, dtype=torch.long, device=device)
        self.flags = torch.zeros(rows, room, dtype=torch.bool, device=device)
        self.memory = torch.zeros(rows, rule.size + 1, dtype=torch.long, device=device)
        """Padded with 0, at least once, so that a row that does not write can put a 0 in its next slot."""
        self._longest = 0
        """No row is longer. It is counted on the host, since asking a GPU would mean waiting for it."""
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

    def writers(self, rows: Tensor) -> Tensor:
        """The places among these rows of those that put their next token into memory."""
        if not self._rule.size:
            return rows[:0]
        flagged = self._network.flags_memory(self.hidden[rows])
        return self._rule.writes(flagged, self.written[rows], self.emitted[rows]).nonzero()[:, 0]

    def write_or_emit(self, rows: Tensor, targets: Tensor) -> Tensor:
        """Record a memory token for each row that writes, and its target for each other. Returns the tokens."""
        flags = torch.zeros_like(rows, dtype=torch.bool)
        if len(places := self.writers(rows)):
            targets = targets.index_copy(0, places, self.memory_tokens(rows[places]))
            flags.index_fill_(0, places, True)
        self.record(rows, targets, flags)
        return targets

    def memory_tokens(self, rows: Tensor) -> Tensor:
        if self._given is not None:
            return self._given[rows, self.written[rows]]
        logits = self._network.output(self.hidden[rows]) if self._rule.needs_logits else None
        return self._rule.choose(logits, self.memory[rows], self._seeds[rows], self._network.config.target_vocabulary)

    def record(self, rows: Tensor, tokens: Tensor, flags: Tensor) -> None:
        """Add a token to each of these rows without running the network, which `read` then does."""
        self.tokens[rows, self.lengths[rows]] = tokens
        self.flags[rows, self.lengths[rows]] = flags
        self.lengths[rows] += 1
        self.memory[rows, self.written[rows]] = tokens * flags
        self.written[rows] += flags
        self._longest = min(self._longest + 1, self.tokens.shape[1])

    def read(self, rows: Tensor) -> None:
        """Run the network on the last token of each of these rows, which are in ascending order."""
        if not len(rows):
            return
        at = self.lengths[rows] - 1
        keys = torch.arange(self._longest, device=at.device)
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
        if self._rule.size:  # Rows write in turn, so the count runs ahead.
            self._longest = int(self.lengths.max())
        self._steps.copy_rows(into, origins, self._longest)
