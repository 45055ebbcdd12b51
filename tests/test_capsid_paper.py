"""The capsid paper's preset, with a small backbone and short walks."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from wsod_ray import InputError, config
from wsod_ray.methods.particles.gaussian import optimise
from wsod_ray.methods.particles.paper import PaperLabeller
from wsod_ray.methods.particles.patch_classifier import PatchClassifier, start_of
from wsod_ray.methods.training import Trainer
from wsod_ray.records import Image
from wsod_ray.simulation import simulate

from .helpers import CPU, distances

DIAMETER = 48


def patch(seed, *centres):
    return simulate(seed, (224, 224), DIAMETER, centres=np.reshape(centres, (-1, 2)), debris=0).pixels


@pytest.fixture(scope="module")
def paper():
    micrographs = [simulate(seed, (448, 448), DIAMETER, 2, 0) for seed in range(16)]
    settings = config.for_fit(
        "gaussian", {"preset": "paper", "diameter": f"{DIAMETER}px", "backbone": "resnet18.a1_in1k"}
    )
    settings = replace(settings, steps=80, iterations=30, step_size=0.01, stop_threshold=0.3)
    torch.manual_seed(0)
    model = PaperLabeller.fit(
        lambda: (Image(each.pixels, answers=each.answers(224)) for each in micrographs), settings, Trainer(CPU)
    )
    return PaperLabeller(model, settings, CPU)


def test_particles_are_found_one_after_another_and_the_search_stops(paper):
    centres = [(60, 70), (165, 150)]
    found, nothing = paper([Image(patch(20, *centres)), Image(patch(21))])
    assert len(found.above(0.5)) == 2
    assert distances(found.above(0.5), centres).max() < DIAMETER / 2
    assert not len(nothing.above(0.5))


def test_the_real_classifier_draws_the_mask_in_from_several_radii_away(paper):
    pixels = paper.prepare(Image(patch(22, (140, 120)))).pixels[None, None]
    starts = torch.tensor([[68.0, 120], [140, 48], [85, 170]])
    ends = optimise(paper.logits, pixels.expand(3, -1, -1, -1), starts, paper.walk)
    assert (ends - torch.tensor([140, 120])).norm(dim=1).median() < DIAMETER / 2


def test_a_walk_starts_inside_the_top_of_the_cam():
    cam = torch.zeros(100, 100)
    cam[10:20, 30:40] = 1
    assert start_of(cam).tolist() == [35, 15]
    cam[80:90, 80:90] = 1  # now their centre of mass lies between them
    x, y = start_of(cam).long().tolist()
    assert cam[y, x] == 1


def test_many_cams_leave_no_hook_or_tensor_behind(paper):
    def held():
        gc.collect()
        hooks = sum(len(module._forward_hooks) + len(module._backward_hooks) for module in paper.classifier.modules())
        return hooks, sum(type(each) is torch.Tensor for each in gc.get_objects())

    pixels = torch.randn(1, 1, 32, 32)
    paper.classifier.cams(pixels)
    before = held()
    for _ in range(1000):
        paper.classifier.cams(pixels)
    assert held() == before


def test_any_timm_name_is_a_backbone():
    assert PatchClassifier("resnet101.random", pretrained=True)(torch.zeros(2, 1, 64, 64)).shape == (2, 1)
    with pytest.raises(InputError, match="is no timm model"):
        PatchClassifier("resnet5O")
