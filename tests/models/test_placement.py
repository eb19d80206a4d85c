"""Which layers go to which GPU."""

from models.placement import layers_by_gpu
from tests.models.architectures import tiny


def test_a_model_is_spread_in_whole_layers_and_only_if_it_must_be():
    model = tiny("llama", num_hidden_layers=8)
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert layers_by_gpu(model, {2: 2 * size, 3: 2 * size}) is None
    layout = layers_by_gpu(model, {2: size * 3 // 4, 3: size * 3 // 4})
    assert (layout["model.layers.0"], layout["model.layers.7"]) == (2, 3)
