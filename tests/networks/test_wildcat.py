"""Pooling within the lung fields, and that the paper's network is unchanged by it."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from analyzers.models.card import Card, InputSpec
from analyzers.models.inference import build_network, load_model
from analyzers.networks.forward_pass import grad_cam
from analyzers.networks.wildcat import WeightedWildcat, WeightedWildcatNetwork
from parenchyma.training.fitting import freeze_before
from parenchyma.training.model_folder import write_model


def identity_head(**settings):
    head = WeightedWildcat(channels=1, **settings)
    nn.init.ones_(head.maps.weight)
    nn.init.zeros_(head.maps.bias)
    return head


def test_wildcat_pools_a_fraction_of_the_weight_and_ignores_regions_without_any():
    regions, weights = torch.tensor([[99, 8, 4, 2, 1, -99], [0, 0.5, 1, 1.5, 1, 0]])

    logit = identity_head(fraction=0.25, alpha=0.5)(torch.cat([regions * weights, weights]).view(1, 2, 2, 3))

    assert logit.item() == pytest.approx(((8 + 4) / 2 + 0.5 * 1) / 2)


def test_only_evidence_in_the_fields_changes_the_score_or_gives_heat(monkeypatch):
    fields, pictures = torch.zeros(3, 1, 8, 8), torch.zeros(3, 1, 8, 8)
    fields[..., :4], pictures[1, 0, 0, 7], pictures[2, 0, 5, 1] = 1, 1, 1
    network = WeightedWildcatNetwork({"pool": nn.MaxPool2d(2)}, 1, within_lung_fields=True)
    monkeypatch.setattr(network.features.segmenter, "forward", lambda _: fields)

    (clear, outside, inside), heat = grad_cam(identity_head(), network.features(pictures))

    assert clear == outside < inside
    assert heat.nonzero().tolist() == [[2, 2, 0]]


def test_what_every_picture_has_in_one_place_gives_no_heat():
    pictures = torch.zeros(4, 1, 14, 14)
    pictures[:, 0, 3, 7], pictures[0, 0, 9, 2] = 1, 0.5
    network = WeightedWildcatNetwork({}, 1, within_lung_fields=False)
    network.features.standardise(list(pictures))
    features = network.features(pictures)

    _, heat = grad_cam(identity_head(), features, network.typical_features(features))

    assert (heat > 1e-3 * heat.max()).nonzero().tolist() == [[0, 9, 2]]


def test_training_all_layers_leaves_the_segmenter_as_it_is():
    network = WeightedWildcatNetwork({"layer": nn.Conv2d(1, 2, 8, 8)}, 2, within_lung_fields=True)
    before = {name: each.clone() for name, each in network.features.segmenter.state_dict().items()}

    freeze_before(network, "all")
    network(torch.rand(2, 1, 64, 64)).sum().backward()

    assert network.features.layer.weight.grad is not None
    assert all(each.grad is None for each in network.features.segmenter.parameters())
    torch.testing.assert_close(dict(network.features.segmenter.state_dict()), before)


@pytest.mark.slow
def test_a_radiograph_model_with_a_card_from_0_1_0_scores_as_that_release_did(tmp_path):
    old_input = {"kind": "radiograph", "shape": [128, 128], "accepted_views": ["PA"]}
    spec = InputSpec(**old_input)
    weights = build_network(spec).state_dict() | {"head.maps.bias": torch.zeros(4)}
    for name, each in weights.items():
        if each.ndim > 1:
            values = (torch.arange(each.numel(), dtype=torch.float64) ** 2 * 0.37).sin().view(each.shape)
            weights[name] = (2 * values / each[0].numel() ** 0.5).float()
    card = write_model(tmp_path, Card(name="old", task="cf_ild", input=spec, basis="A formula."), weights)
    Path(tmp_path, "card.json").write_text(json.dumps(card.model_dump(mode="json") | {"input": old_input}))
    picture = (torch.arange(128 * 128.0).view(1, 1, 128, 128) * 0.37).sin()

    model = load_model(tmp_path, "cpu")
    scores = model.predict(torch.cat([picture, -picture.mT]))

    assert scores == pytest.approx([0.280278, 0.260730], abs=1e-5)
    assert not model.has_typical_features
