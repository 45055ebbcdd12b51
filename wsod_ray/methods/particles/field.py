"""A micrograph at the working scale, where every particle has the same width and contrast."""

import math
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from wsod_ray.errors import ImageError
from wsod_ray.records import Array

MAX_WORKING_PIXELS = 250_000_000
BAND_PIXELS = 1 << 20  # converted and binned at a time, so that a CPU works inside its cache
BLUR_BINNING = 4
BLUR_SIGMA = 1.0  # diameters
CONTRAST_FLOOR = 2.0  # times the image's median local contrast, so that empty areas stay faint


@dataclass(frozen=True)
class Field:
    """pixels: (h, w) float32. scale: original pixels per working pixel along x and y."""

    pixels: Tensor
    scale: tuple[float, float]
    diameter_px: float  # in original pixels


def resample(pixels: Array, diameter_px: float, working_diameter: float, device: torch.device) -> Field:
    """Shrink (H, W) or (H, W, 3) pixels with antialiasing, so that a particle is `working_diameter` wide."""
    factor = diameter_px / working_diameter
    height, width = pixels.shape[:2]
    if min(height, width) < diameter_px:
        raise ImageError(f"the image ({width}x{height}) is smaller than one particle ({diameter_px:.0f} px)")
    if height * width / factor**2 > MAX_WORKING_PIXELS:
        raise ImageError(f"particles of {diameter_px:.1f} px are too small for an image of {width}x{height}")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # read-only buffers are only read
        raw = torch.from_numpy(pixels).to(device)
    binning = max(1, int(factor / 1.5))
    binned = _bin(raw, binning)
    size = [round(side * binning / factor) for side in binned.shape]
    shrunk = F.interpolate(binned[None, None], size, mode="bilinear", antialias=True)[0, 0]
    scale_y, scale_x = (side * binning / new for side, new in zip(binned.shape, size, strict=True))
    return Field(shrunk, (scale_x, scale_y), diameter_px)


def _bin(raw: Tensor, binning: int) -> Tensor:
    """(H, W[, 3]) -> (H // binning, W // binning) float32 around zero, with hot pixels and NaNs tamed."""
    low, middle, high = _usual_range(raw)
    height, width = raw.shape[0] // binning, raw.shape[1] // binning
    rows = height if raw.is_cuda else max(1, BAND_PIXELS // (width * binning**2))
    bands = []
    for band in raw[: height * binning, : width * binning].split(rows * binning):
        grey = _grey(band).clamp(low, high).nan_to_num_(middle)
        bands.append(grey.unflatten(0, (-1, binning)).sum(1))
    columns = torch.cat(bands).unflatten(1, (-1, binning)).unbind(2)
    return (sum(columns[1:], columns[0]) / binning**2 - middle) / max(high - low, 1e-30)


def _grey(raw: Tensor) -> Tensor:
    return raw.float().mean(2) if raw.ndim == 3 else raw.float()


def _usual_range(raw: Tensor) -> tuple[float, float, float]:
    """The median, and bounds around it that only outliers pass, from a sparse grid of pixels."""
    step = max(1, math.isqrt(raw.shape[0] * raw.shape[1]) // 128) | 1
    sample = _grey(raw[::step, ::step]).flatten()
    sample = sample[sample.isfinite()]
    if not len(sample):
        raise ImageError("the image holds no finite value")
    low, middle, high = sample.quantile(sample.new_tensor([0.002, 0.5, 0.998])).tolist()
    if low == high:  # a few particles on a perfectly even ground
        low, high = sample.min().item(), sample.max().item()
    return low - (high - low), middle, high + (high - low)


def standardise(pixels: Tensor) -> Tensor:
    """(h, w) -> zero mean and unit variance over the whole image."""
    return (pixels - pixels.mean()) / pixels.std().clamp(min=1e-6)


def flatten(pixels: Tensor, diameter: float) -> Tensor:
    """(h, w) -> the same with the slow background removed and strong local contrast evened out."""
    sigma = BLUR_SIGMA * diameter / BLUR_BINNING
    coverage = _blur(torch.ones_like(_coarse(pixels)), sigma)
    detail = pixels - _fine(_blur(_coarse(pixels), sigma) / coverage, pixels)
    variance = _blur(_coarse(detail.square()), sigma) / coverage
    floor = CONTRAST_FLOOR**2 * variance.median() + 1e-10
    return detail * _fine(CONTRAST_FLOOR * (variance + floor).rsqrt(), pixels)


def _coarse(pixels: Tensor) -> Tensor:
    return F.avg_pool2d(pixels[None, None], BLUR_BINNING, ceil_mode=True)[0, 0]


def _fine(coarse: Tensor, like: Tensor) -> Tensor:
    enlarged = F.interpolate(coarse[None, None], scale_factor=BLUR_BINNING, mode="bilinear")
    return enlarged[0, 0, : like.shape[0], : like.shape[1]]


def _blur(pixels: Tensor, sigma: float) -> Tensor:
    """Gaussian blur of (h, w), with zeros outside; sigma in pixels."""
    reach = math.ceil(3 * sigma)
    kernel = torch.exp(-0.5 * (torch.arange(-reach, reach + 1, device=pixels.device) / sigma) ** 2)
    for _ in range(2):
        pixels = (F.pad(pixels, (reach, reach)).unfold(1, len(kernel), 1) @ kernel).T
    return pixels
