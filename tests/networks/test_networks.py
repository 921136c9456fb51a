import pytest
import torch
from torch import nn

from analyzers.models.card import InputSpec
from analyzers.models.inference import build_network
from analyzers.models.tasks import PAIR_KINDS
from analyzers.networks.classifiers import VoxResNet
from analyzers.networks.forward_pass import compute_features, grad_cam, heat_map, is_mixed_precision_safe
from analyzers.networks.wildcat import Wildcat


def widths(network, kind):
    return [len(layer.weight) for layer in network.modules() if isinstance(layer, kind)]


@pytest.mark.parametrize("kind", PAIR_KINDS)
def test_cprm_has_the_papers_layers_for_each_of_its_eight_inputs(kind):
    with torch.device("meta"):
        network = build_network(InputSpec(kind=kind, shape=(32, 32, 32)))
        assert network(torch.empty(3, 2 if kind == "in_ex" else 1, 32, 32, 32)).shape == (3,)
    assert widths(network, nn.Conv3d) == widths(network, nn.BatchNorm3d) == [32, 64, 128]
    assert widths(network, nn.Linear) == [128, 128, 2]


def test_voxresnet_has_the_papers_layers_and_halves_its_input_three_times():
    with torch.device("meta"):
        network = VoxResNet()
        assert network.features(torch.empty(1, 1, 110, 200, 200)).shape == (1, 64, 14, 25, 25)
    assert widths(network, nn.Conv3d) == [32, 32] + [64] * 15


def test_wildcat_pools_the_highest_regions_plus_alpha_times_the_lowest():
    head = Wildcat(channels=1, maps=2, fraction=0.2, alpha=0.5)
    head.maps.weight.data = torch.tensor([1.0, 3.0]).view(2, 1, 1, 1)
    nn.init.zeros_(head.maps.bias)

    logit = head(torch.arange(10.0).view(1, 1, 2, 5))

    assert logit.item() == pytest.approx((2 * 8.5 + 0.5 * 2 * 0.5) / 2)


@pytest.mark.parametrize("grid", [(4, 6), (4, 6, 5)])
def test_grad_cam_shows_what_raises_the_score_and_peaks_at_the_score(grid):
    features = torch.zeros(1, 2, *grid)
    features[0, 0, 1, 4], features[0, 0, 3, 0], features[0, 1, 2, 2] = 2, 1, 9

    def head(maps):
        return maps.flatten(2).mean(2) @ torch.tensor([1.0, -1.0])

    logits, activations = grad_cam(head, features)
    heat = heat_map(activations[0], 0.1, grid)

    assert logits == head(features)
    assert torch.allclose(heat, 0.05 * features[0, 0])
    assert not heat_map(torch.zeros(grid), 0.9, grid).any()


def test_mixed_precision_is_safe_only_if_it_does_not_change_the_scores():
    torch.manual_seed(0)
    network = build_network(InputSpec(kind="prm", shape=(8, 8, 8))).eval()

    assert is_mixed_precision_safe(network, (1, 8, 8, 8), slope=1)
    network.head[-2].weight.data *= 1e6
    assert not is_mixed_precision_safe(network, (1, 8, 8, 8), slope=1)


@torch.no_grad()
def test_an_input_that_overflows_half_precision_is_scored_in_float32():
    network, batch = build_network(InputSpec(kind="prm", shape=(8, 8, 8))).eval(), torch.ones(1, 1, 8, 8, 8)

    mixed, exact = (compute_features(network, 1e6 * batch, mixed=each) for each in (True, False))

    assert torch.equal(mixed, exact)
