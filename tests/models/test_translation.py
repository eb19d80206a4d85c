"""The fast rollout and decoders against literal ones that rerun the whole network at every step."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from models.translation import END, MEM, PAD, START
from models.translation.decoding import DecoderState
from models.translation.memory import MemoryRule, sample_nucleus, uniform
from models.translation.network import Translator, TranslatorConfig
from models.translation.rollout import mixed_hidden, reference_loss, roll_out
from models.translation.search import Search, padded, translate

VOCABULARY = 24
RULES = {
    "baseline": MemoryRule(),
    "nucleus": MemoryRule(4),
    "different": MemoryRule(4, content="different"),
    "leading": MemoryRule(4, leading=True, content="different"),
    "constant": MemoryRule(4, content="constant"),
    "random": MemoryRule(4, content="random"),
    "scheduled": MemoryRule(4, schedule=(1, 2)),
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
SEEDS = np.arange(6, dtype=np.uint64) * 1000


def sentences(seed):
    generator = np.random.default_rng(seed)
    return [
        [START, *generator.integers(4, VOCABULARY, length).tolist(), END]
        for length in generator.permutation([1, 2, 3, 5, 6, 8])
    ]


SOURCES, REFERENCES = sentences(0), sentences(1)


def network(**settings):
    torch.manual_seed(3)
    model = (
        Translator(TranslatorConfig(VOCABULARY, VOCABULARY, layers=2, heads=2, width=16, feed_forward=24, **settings))
        .double()
        .eval()
    )
    for table in (model.source_embedding, model.target_embedding):
        table.weight.data *= 10
    model.output.bias.data[END] += 0.7
    # An untrained flag says the same everywhere. Blind it to the mean output, so that it says both.
    tokens = batch(REFERENCES)
    mean = (
        mixed_hidden(model, MemoryRule(), model.encode(batch(SOURCES)), tokens, tokens < 0)[tokens != PAD]
        .mean(0)
        .detach()
    )
    model.flag_output.weight.data -= torch.outer(model.flag_output.weight.data @ mean, mean) / mean.dot(mean)
    return model


def batch(lists):
    return padded(lists, torch.device("cpu"))


@torch.no_grad()
def last_hidden(model, rule, source, tokens, flags):
    return mixed_hidden(model, rule, model.encode(batch([source])), batch([tokens]), torch.tensor([flags]))[:, -1]


@torch.no_grad()
def with_writes(model, rule, source, seed, tokens, flags):
    """The sequence after all the writes that come next, and the decoder's output at its end."""
    while True:
        hidden = last_hidden(model, rule, source, tokens, flags)
        memory = [t for t, flag in zip(tokens, flags, strict=True) if flag]
        if rule.leading:
            wants = True
        elif rule.schedule:
            wants = flags.count(False) - 1 >= rule.schedule[0] + len(memory) * rule.schedule[1]
        else:
            wants = model.flag_output(hidden).argmax() == 1
        if wants and len(memory) < rule.size:
            logits = model.output(hidden) if rule.needs_logits else None
            stored = torch.tensor([memory + [0] * (rule.size - len(memory))])
            tokens, flags = (
                [
                    *tokens,
                    rule.choose(logits, stored, torch.from_numpy(np.array([seed]).astype("int64")), VOCABULARY).item(),
                ],
                [*flags, True],
            )
        elif START not in tokens:
            tokens, flags = [*tokens, START], [*flags, False]
        else:
            return tokens, flags, hidden


def literal(model, rule, source, seed, reference=None):
    """Teacher-forced with a reference, and greedy without."""
    tokens, flags = ([MEM], [True]) if rule.leading else ([START], [False])
    for emitted in range(2 * len(source) + 10 if reference is None else len(reference) - 1):
        tokens, flags, hidden = with_writes(model, rule, source, seed, tokens, flags)
        allowed = [token for token in range(VOCABULARY) if token not in (PAD, START, MEM)]
        token = allowed[model.output(hidden)[0, allowed].argmax()] if reference is None else reference[emitted + 1]
        tokens, flags = [*tokens, token], [*flags, False]
        if token == END:
            break
    return tokens, flags


def without_ends(tokens, flags):
    return [(token, flag) for token, flag in zip(tokens, flags, strict=True) if token not in (START, END)]


@every_rule
@pytest.mark.parametrize(
    "settings", [{}, {"pre_norm": True, "tied": True, "encoder_memory": 3}], ids=["paper", "modern"]
)
def test_the_fast_rollout_equals_the_literal_one(rule, settings):
    model = network(**settings)
    tokens, flags = roll_out(model, rule, model.encode(batch(SOURCES)), batch(REFERENCES), SEEDS)
    assert bool(flags.any()) == bool(rule.size) and flags.sum(1).max() <= rule.size
    for row, (source, reference) in enumerate(zip(SOURCES, REFERENCES, strict=True)):
        real = tokens[row] != PAD
        assert (tokens[row, real].tolist(), flags[row, real].tolist()) == literal(
            model, rule, source, SEEDS[row], reference
        )
        memory = tokens[row, flags[row]].tolist()
        assert not {PAD, START, END} & set(memory)
        assert rule.content != "different" or len(set(memory)) == len(memory)


@every_rule
def test_cached_batched_decoding_equals_uncached_decoding_of_each_sentence(rule):
    model = network()
    outputs = translate(model, rule, batch(SOURCES), SEEDS, Search())
    assert [without_ends(each.tokens, each.flags) for each in outputs] == [
        without_ends(*literal(model, rule, *pair)) for pair in zip(SOURCES, SEEDS, strict=True)
    ]
    assert len({len(each.target) for each in outputs}) > 1


def literal_beam(model, rule, source, seed, width):
    beam, finished, limit = [(0.0, [MEM] if rule.leading else [START], [rule.leading])], [], 2 * len(source) + 10
    for length in range(1, limit + 1):
        candidates = []
        for score, *sequence in beam:
            tokens, flags, hidden = with_writes(model, rule, source, seed, *sequence)
            logits = model.output(hidden)[0].detach().index_fill(0, torch.tensor([PAD, START, MEM]), -torch.inf)
            candidates += [
                (score + each, [*tokens, token], [*flags, False])
                for token, each in enumerate(logits.log_softmax(0).tolist())
            ]
        candidates.sort(reverse=True)
        finished += [
            (score / length, *rest) for score, *rest in candidates[:width] if rest[0][-1] == END or length == limit
        ]
        if len(finished) >= width:
            break
        beam = [each for each in candidates if each[1][-1] != END][:width]
    return without_ends(*max(finished)[1:])


@pytest.mark.parametrize("name", ["baseline", "nucleus", "leading"])
def test_beam_search_equals_a_literal_one_on_each_sentence(name):
    model, rule = network(), RULES[name]
    outputs = translate(model, rule, batch(SOURCES), SEEDS, Search(beam=3))
    assert [without_ends(each.tokens, each.flags) for each in outputs] == [
        literal_beam(model, rule, *pair, 3) for pair in zip(SOURCES, SEEDS, strict=True)
    ]


@every_rule
def test_only_reference_tokens_carry_loss(rule):
    model = network()
    source = model.encode(batch(SOURCES))
    tokens, flags = roll_out(model, rule, source, batch(REFERENCES), SEEDS)
    expected = 0
    for row, (ids, marks) in enumerate(zip(tokens.tolist(), flags.tolist(), strict=True)):
        for at in range(1, len(ids)):
            if not marks[at] and ids[at] not in (PAD, START):
                expected -= (
                    model.output(last_hidden(model, rule, SOURCES[row], ids[:at], marks[:at]))
                    .log_softmax(1)[0, ids[at]]
                    .item()
                )
    loss, _ = reference_loss(model, rule, source, tokens, flags)
    assert loss.item() == pytest.approx(expected)
    loss.backward()
    assert model.flag_output.weight.grad is None


@every_rule
def test_no_position_sees_a_later_reference_token(rule):
    model, one = network(), [START, 5, 6, 7, 8, 9, END]
    source = model.encode(batch([SOURCES[0]] * 2))
    tokens, flags = roll_out(model, rule, source, batch([one, [*one[:3], 20, 21, END]]), SEEDS[[1, 1]])
    parting = int((~flags[0]).nonzero()[3])
    hidden = mixed_hidden(model, rule, source, tokens, flags)
    assert torch.equal(tokens[0, :parting], tokens[1, :parting])
    torch.testing.assert_close(hidden[0, :parting], hidden[1, :parting])
    assert not torch.allclose(hidden[0, parting], hidden[1, parting])


def test_after_leading_slots_the_first_slot_and_the_start_token_are_hidden():
    positions = torch.arange(5)
    sees = MemoryRule(2, leading=True).sees(positions[:, None], positions)
    assert sees.int().tolist()[2:] == [[1, 1, 1, 0, 0], [0, 1, 0, 1, 0], [0, 1, 0, 1, 1]]


def test_with_memory_hidden_its_content_cannot_matter():
    model, rule = network(), RULES["scheduled"]

    def targets(hide, content):
        return [
            each.target
            for each in translate(model, rule, batch(SOURCES), SEEDS, Search(hide_memory=hide), [content] * 6)
        ]

    assert targets(True, [5, 6]) == targets(True, [17])
    assert targets(False, [5, 6]) != targets(False, [17])


@pytest.mark.parametrize(("top_p", "kept"), [(0.01, [3]), (0.75, [3, 0, 4]), (1.0, range(5))])
def test_nucleus_sampling_keeps_the_token_that_crosses_p(top_p, kept):
    shares, count = torch.tensor([0.3, 0.04, 0.06, 0.4, 0.2], dtype=torch.float64), 40_000
    drawn = sample_nucleus(shares.expand(count, 5), top_p, torch.arange(count), torch.zeros(count, dtype=torch.long))
    expected = torch.zeros(5, dtype=torch.float64).index_copy(0, torch.tensor(kept), shares[list(kept)])
    assert set(drawn.tolist()) == set(kept)
    torch.testing.assert_close(
        drawn.bincount(minlength=5).double() / count, expected / expected.sum(), atol=0.01, rtol=0
    )


def test_random_numbers_are_splitmix64s():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # Its first outputs from seed 0.
    drawn = [uniform(torch.tensor([0]), torch.tensor([0]), attempt).item() for attempt in range(3)]
    assert drawn == [(each >> 11) / 2**53 for each in published]


def test_a_draw_from_many_tokens_is_the_one_that_a_running_sum_gives():
    torch.manual_seed(0)
    shares = (torch.randn(500, 300, dtype=torch.float64) * 4).softmax(1) * (torch.rand(500, 300) > 0.5)
    shares[:, 64:128] = 0
    seeds, slots = torch.arange(500), torch.zeros(500, dtype=torch.long)
    running, points = shares.cumsum(1), (1 - uniform(seeds, slots, 0))[:, None]
    expected = torch.searchsorted(running, points * running[:, -1:])[:, 0]
    assert torch.equal(sample_nucleus(shares, 1.0, seeds, slots), expected)


def test_a_step_drops_out_as_a_whole_pass_does():
    model, start = network(dropout=0.3).train(), batch(REFERENCES)[:, :1]
    source = model.encode(batch(SOURCES))
    with torch.no_grad():
        torch.manual_seed(0)
        stepped = DecoderState(model, MemoryRule(), source, SEEDS, 1).hidden
        torch.manual_seed(0)
        torch.testing.assert_close(stepped, mixed_hidden(model, MemoryRule(), source, start, start < 0)[:, 0])


def test_in_mixed_precision_every_weight_gets_a_gradient_after_a_rollout():
    model, rule = network().float().train(), RULES["scheduled"]
    with torch.autocast("cpu", torch.bfloat16):
        source = model.encode(batch(SOURCES))
        loss, _ = reference_loss(model, rule, source, *roll_out(model, rule, source, batch(REFERENCES), SEEDS))
    loss.backward()
    assert [name for name, each in model.named_parameters() if each.grad is None] == ["flag_output.weight"]


def test_positions_are_exact_in_bfloat16():
    model, positions = network(), torch.arange(300)
    exact = model._embed(torch.zeros(300, 16, dtype=torch.float64), positions)
    assert (model._embed(torch.zeros(300, 16, dtype=torch.bfloat16), positions) - exact).abs().max() < 0.005


def test_memory_of_size_0_is_torchs_own_transformer():
    model, sizes = network(), {"d_model": 16, "nhead": 2, "dim_feedforward": 24, "layer_norm_eps": 1e-6}
    plain = torch.nn.Transformer(
        num_encoder_layers=2, num_decoder_layers=2, dropout=0, batch_first=True, **sizes
    ).double()
    plain.encoder.norm = plain.decoder.norm = None
    for ours, theirs in zip(
        [*model.encoder, *model.decoder], [*plain.encoder.layers, *plain.decoder.layers], strict=True
    ):
        parts = {"self_attn.in_proj_": [ours.own_in], "self_attn.out_proj.": [ours.own_out]}
        parts |= {"linear1.": [ours.expand], "linear2.": [ours.contract]}
        parts |= {f"norm{number}.": [norm] for number, norm in enumerate(ours.norms, 1)}
        if len(ours.norms) == 3:
            parts["multihead_attn.in_proj_"] = [ours.cross_query, ours.cross_in]
            parts["multihead_attn.out_proj."] = [ours.cross_out]
        theirs.load_state_dict(
            {
                name + kind: torch.cat([getattr(layer, kind) for layer in layers])
                for name, layers in parts.items()
                for kind in ("weight", "bias")
            }
        )

    def embedded(table, ids):
        angles = torch.arange(len(ids))[:, None] / 10000 ** (torch.arange(0, 16, 2).double() / 16)
        return (table.weight[ids] * 4 + torch.stack([angles.sin(), angles.cos()], -1).flatten(1))[None]

    expected = 0
    for source, reference in zip(SOURCES, REFERENCES, strict=True):
        hidden = plain(
            embedded(model.source_embedding, source),
            embedded(model.target_embedding, reference[:-1]) + model.flag_embedding.weight[0],
            tgt_mask=plain.generate_square_subsequent_mask(len(reference) - 1, dtype=torch.float64),
        )
        expected += torch.nn.functional.cross_entropy(
            model.output(hidden[0]), torch.tensor(reference[1:]), reduction="sum"
        )
    rule, encoded = MemoryRule(0), model.encode(batch(SOURCES))
    loss, _ = reference_loss(model, rule, encoded, *roll_out(model, rule, encoded, batch(REFERENCES), SEEDS))
    torch.testing.assert_close(loss, expected)


class Waits(TorchDispatchMode):
    """Counts the operations for whose result the host would wait on a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments, named=None):
        name = operation.__name__.partition(".")[0]
        indices = arguments[1] if name in ("index", "index_put_") else []
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        self.count += by_mask or name in ("item", "is_nonzero", "_local_scalar_dense", "nonzero")
        return operation(*arguments, **named or {})


@pytest.mark.parametrize("beam", [1, 3])
def test_plain_search_waits_for_the_device_once_a_step(beam):
    model, source = network(), batch(SOURCES)
    model.output.bias.data[END] = -1e9
    with Waits() as waits:
        outputs = translate(model, MemoryRule(), source, SEEDS, Search(beam))
    assert max(len(each.tokens) for each in outputs) == 30 and 30 <= waits.count <= 33


def test_a_rollout_waits_to_learn_who_writes_whether_a_draw_holds_and_who_goes_on():
    model, rule = network(), MemoryRule(size=3, top_p=1.0, schedule=(0, 0))
    source = model.encode(batch(SOURCES))
    with Waits() as waits:
        flags = roll_out(model, rule, source, batch(REFERENCES), SEEDS)[1]
    assert flags[:, 1:4].all() and waits.count <= 3 * 3 + 2
