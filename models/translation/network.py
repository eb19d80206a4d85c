"""The encoder-decoder. Every decoder input carries a flag that says whether it is a target token or a memory token."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, relu, scaled_dot_product_attention

from models.cpu.dropout import dropout
from models.translation import MEM, PAD

NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class TranslatorConfig:
    source_vocabulary: int
    target_vocabulary: int
    layers: int = 4
    heads: int = 8
    width: int = 128
    feed_forward: int = 512
    dropout: float = 0.1
    pre_norm: bool = False
    tied: bool | Literal["all"] = False
    encoder_memory: int = 0


@dataclass(frozen=True)
class EncoderOutput:
    """What the decoder needs of a batch of sources."""

    keys_values: list[Tensor]
    """For each decoder layer: (2, batch, heads, source, head width)."""
    mask: Tensor
    """(batch, 1, 1, source), true at real tokens."""

    def select(self, rows: Tensor) -> "EncoderOutput":
        return EncoderOutput([each.index_select(1, rows) for each in self.keys_values], self.mask[rows])


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Layer(nn.Module):
    def __init__(self, config: TranslatorConfig, *, crosses: bool) -> None:
        super().__init__()
        width = config.width
        self.config = config
        self.own_in, self.own_out = _linear(width, 3 * width), _linear(width, width)
        if crosses:
            self.cross_query = _linear(width, width)
            self.cross_in = _linear(width, 2 * width)
            self.cross_out = _linear(width, width)
            for part in (self.cross_query, self.cross_in):  # As if they were one matrix, like `own_in`.
                nn.init.uniform_(part.weight, -math.sqrt(1.5 / width), math.sqrt(1.5 / width))
        self.expand, self.contract = _linear(width, config.feed_forward), _linear(config.feed_forward, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width, NORM_EPSILON) for _ in range(3 if crosses else 2))

    def split_heads(self, values: Tensor) -> Tensor:
        """(batch, length, parts × width) to (parts, batch, heads, length, head width)."""
        heads = self.config.heads
        return values.view(*values.shape[:2], -1, heads, self.config.width // heads).permute(2, 0, 3, 1, 4)

    def _before(self, number: int, values: Tensor) -> Tensor:
        result: Tensor = self.norms[number](values) if self.config.pre_norm else values
        return result

    def _after(self, number: int, values: Tensor, change: Tensor) -> Tensor:
        values = values + dropout(change, self.config.dropout, self.training)
        result: Tensor = values if self.config.pre_norm else self.norms[number](values)
        return result

    def forward(self, values: Tensor, mask: Tensor, source: tuple[Tensor, Tensor, Tensor] | None = None) -> Tensor:
        """`source` has the keys, values and mask that a decoder layer crosses to."""
        queries, keys, contents = self.split_heads(self.own_in(self._before(0, values)))
        values = self._after(0, values, self.own_out(_attend(queries, keys, contents, mask)))
        if source:
            (queries,) = self.split_heads(self.cross_query(self._before(1, values)))
            values = self._after(1, values, self.cross_out(_attend(queries, *source)))
        return self._after(-1, values, self.contract(relu(self.expand(self._before(-1, values)), inplace=True)))


def _attend(queries: Tensor, keys: Tensor, contents: Tensor, mask: Tensor) -> Tensor:
    """(batch, heads, length, head width) each, to (batch, length, width)."""
    return scaled_dot_product_attention(queries, keys, contents, mask).transpose(1, 2).flatten(2)


class Translator(nn.Module):
    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        self.config = config
        self.source_embedding = nn.Embedding(config.source_vocabulary, config.width)
        self.target_embedding = nn.Embedding(config.target_vocabulary, config.width)
        self.flag_embedding = nn.Embedding(2, config.width)
        for table in (self.source_embedding, self.target_embedding, self.flag_embedding):
            nn.init.uniform_(table.weight, -0.05, 0.05)
        self.encoder = nn.ModuleList(Layer(config, crosses=False) for _ in range(config.layers))
        self.decoder = nn.ModuleList(Layer(config, crosses=True) for _ in range(config.layers))
        self.encoder_norm, self.decoder_norm = (
            nn.LayerNorm(config.width, NORM_EPSILON) if config.pre_norm else nn.Identity() for _ in range(2)
        )
        # The output layer's V + 2 units. The loss never sees the last two, so they keep their initial weights.
        self.output = nn.Linear(config.width, config.target_vocabulary)
        self.flag_output = nn.Linear(config.width, 2, bias=False).requires_grad_(False)
        if config.tied:
            self.output.weight = self.target_embedding.weight
        if config.tied == "all":
            self.source_embedding.weight = self.target_embedding.weight

    @property
    def device(self) -> torch.device:
        return self.output.weight.device

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        width = self.config.width
        exact = torch.promote_types(tokens.dtype, torch.float32)  # In bfloat16, the angles would be off by radians.
        angles = positions[..., None] * 10000 ** (torch.arange(0, width, 2, device=tokens.device, dtype=exact) / -width)
        waves = torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :width]
        return tokens * math.sqrt(width) + waves.to(tokens.dtype)

    def encode(self, source: Tensor) -> EncoderOutput:
        """(batch, source), padded on the right."""
        source = nn.functional.pad(source, (self.config.encoder_memory, 0), value=MEM)
        mask = (source != PAD)[:, None, None]
        values = self._embed(self.source_embedding(source), torch.arange(source.shape[1], device=source.device))
        values = dropout(values, self.config.dropout, self.training)
        for layer in self.encoder:
            values = layer(values, mask)
        values = self.encoder_norm(values)
        return EncoderOutput([layer.split_heads(layer.cross_in(values)) for layer in self.decoder_layers()], mask)

    def decoder_layers(self) -> list[Layer]:
        return [layer for layer in self.decoder if isinstance(layer, Layer)]

    def decoder_inputs(self, tokens: Tensor, flags: Tensor, positions: Tensor, *, blank_memory: bool = False) -> Tensor:
        embedded = self.target_embedding(tokens)
        if blank_memory:
            embedded = embedded.masked_fill(flags[..., None], 0)
        inputs = self._embed(embedded, positions) + self.flag_embedding(flags.long())
        return dropout(inputs, self.config.dropout, self.training)

    def decode(self, source: EncoderOutput, tokens: Tensor, flags: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        """Tokens and flags (batch, length) to (batch, length, width). `mask` is true where a query may see a key."""
        values = self.decoder_inputs(tokens, flags, positions)
        for layer, keys_values in zip(self.decoder, source.keys_values, strict=True):
            values = layer(values, mask, (*keys_values, source.mask))
        hidden: Tensor = self.decoder_norm(values)
        return hidden

    def flags_memory(self, hidden: Tensor) -> Tensor:
        """Whether the next token is to go to memory: the argmax of the two flag units."""
        logits = linear(hidden, self.flag_output.weight)
        return logits[..., 1] > logits[..., 0]
