"""The fused output layer and the LSTM against their plain definitions."""

import math

import numpy as np
import pytest
import torch

from models import output_layer
from models.awd_lstm import AwdLstm, LstmConfig
from models.cpu.dropout import dropout
from models.output_layer import cross_entropy, describe_rows
from models.scoring.scorers import LstmScorer
from tests.models.test_surprisal import branching_queries


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_and_its_gradients_equal_torchs(smoothing, monkeypatch):
    monkeypatch.setitem(output_layer.LOGITS_AT_ONCE, "cpu", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(600, 8), (50, 8), (50,)]]
    targets, logits = torch.randint(50, (600,)), torch.nn.functional.linear(*inputs)
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    loss, nats = output_layer.cross_entropy(*inputs, targets, smoothing)
    torch.testing.assert_close(
        (loss, nats), (expected, torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
    )
    torch.testing.assert_close(torch.autograd.grad(loss / 7, inputs), torch.autograd.grad(expected / 7, inputs))


def test_dropout_drops_its_share_and_keeps_the_mean():
    values = dropout(torch.ones(301, 1001), 0.1, training=True)
    assert values.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    assert (values == 0).double().mean().item() == pytest.approx(0.1, abs=0.003)
    assert dropout(values, 0.1, training=False) is values


def lstm(**settings):
    torch.manual_seed(0)
    model = AwdLstm(LstmConfig(100, 2, 8, 12, [10, 40], **settings)).double()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.5)
    return model


def test_the_split_softmax_is_a_distribution_and_training_uses_it():
    model = lstm()
    outputs = model(torch.tensor([[3]]), model.fresh_state(1))[0].expand(100, 1, -1)
    nats = model.token_nats(outputs[:, 0], torch.arange(100))
    assert (-nats).exp().sum().item() == pytest.approx(1)
    assert model.loss(outputs, torch.arange(100)[:, None])[0].item() == pytest.approx(nats.sum().item())


def test_a_fresh_lstm_predicts_the_unigram_distribution():
    model, counts = lstm(), torch.arange(100).flip(0)
    model.start_from_counts(counts)
    nats = model.token_nats(torch.zeros(100, 8, dtype=torch.float64), torch.arange(100))
    torch.testing.assert_close((-nats).exp().float(), (counts + 1) / 5050)


def test_the_lstms_tree_equals_one_text_at_a_time():
    model, queries = lstm().eval(), branching_queries()
    for query, bits in zip(queries, LstmScorer(model).surprisal(queries), strict=True):
        tokens = torch.tensor(query.tokens)
        nats = model.token_nats(model(tokens[:-1, None], model.fresh_state(1))[0][:, 0], tokens[1:])
        np.testing.assert_allclose(bits, nats[np.array(query.wanted) - 1] / math.log(2))


def test_the_lstms_dropouts_keep_their_mask_over_time():
    model = lstm(weight_drop=0.5, output_dropout=0.5)
    outputs = model(torch.randint(100, (6, 1)), model.fresh_state(1))[0]
    outputs.retain_grad()
    model.loss(outputs, torch.randint(100, (6, 1)))[0].backward()
    dropped = outputs.grad[:, 0] == 0
    assert dropped.any() and (dropped == dropped[0]).all()
    assert 0.4 < (model.layers[0].from_state.grad == 0).double().mean() < 0.6


def test_a_huge_loss_is_reported_as_it_is():
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(9, 8) * 1000, torch.randn(50, 8, requires_grad=True), torch.arange(9)
    expected = torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert expected > 9 * 1000
    torch.testing.assert_close(output_layer.cross_entropy(hidden, weight, None, targets)[1], expected)


def test_what_all_logits_share_costs_no_digits_in_bfloat16():
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(50, 16, generator=generator), torch.randn(90, 16, generator=generator) / 4 + 100
    with torch.autocast("cpu", torch.bfloat16):
        rough = cross_entropy(hidden, weight, None, torch.arange(50))[1].item()
    assert rough == pytest.approx(cross_entropy(hidden, weight, None, torch.arange(50))[1].item(), rel=0.005)


def test_tokens_that_tie_for_the_top_count_together():
    top = describe_rows(torch.tensor([[2.0, 2, 1], [2, 1, 1]]).log(), torch.zeros(3, 0))[:, -1]
    assert (-top).exp().tolist() == pytest.approx([4 / 5, 2 / 4])


@torch.no_grad()
def test_a_wide_layer_in_pieces_equals_the_whole_and_is_left_as_it_was():
    layer, hidden = torch.nn.Linear(8, 2 * output_layer.VOCABULARY_AT_ONCE + 3).double(), torch.randn(2, 5, 8).double()
    with output_layer.in_pieces(layer):
        found = layer(hidden)
    assert "forward" not in vars(layer)
    torch.testing.assert_close(found, layer(hidden))
