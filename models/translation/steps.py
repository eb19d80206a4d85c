"""The decoder's layers for one new token in each row, over cached keys and values.

A step is many small operations, whose overhead would exceed their arithmetic. So this works on plain matrices, laid out
once for all steps, and not through the network's modules.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from models.dropout import dropout
from models.translation.network import Encoded, Layer, Translator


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
    def __init__(self, network: Translator, source: Encoded, room: int) -> None:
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
