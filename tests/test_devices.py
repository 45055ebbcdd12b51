import pytest
import torch

from benchmarks import gpu
from wsod_ray.io.run import Run
from wsod_ray.methods.device import best_device, compute_dtype
from wsod_ray.records import Image


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bf16_only_where_the_hardware_has_it(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native or including_emulation)
    for device in map(torch.device, ("cpu", "cuda")):
        assert compute_dtype(device) == expected
        assert compute_dtype(device, "fp32") == torch.float32


def test_the_best_device_gives_the_picks_of_the_cpu_in_fp32(fitted):
    model = Run(fitted).load_model()
    share, distance = gpu.agreement(model, [Image(each.pixels) for each in gpu.frames(2048, 1)], best_device())
    assert share > 0.97
    assert distance < 0.03 * gpu.DIAMETER
