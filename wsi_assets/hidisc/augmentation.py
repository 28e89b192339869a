"""The paper's augmentations, and one for H&E. Each image gets its own draws, but a step treats its images at once."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample
from torchvision.transforms.v2 import functional as transforms

from wsi_assets.recipes import HiDiscSettings

Step = Callable[[Tensor], Tensor]
"""Takes and gives square images in [0, 1], shaped [n, 3, side, side]."""

_FLIPS = (transforms.horizontal_flip, transforms.vertical_flip)
_STAIN_JITTER = 0.4
_RGB_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def augment(images: Tensor, settings: HiDiscSettings) -> Tensor:
    """It draws on PyTorch's random state."""
    images = images.clone(memory_format=torch.contiguous_format)
    for step, probability in _steps(settings):
        if probability == 1:
            images = step(images)
            continue
        chosen = (torch.rand(len(images)) < probability).nonzero()[:, 0].to(images.device)
        if len(chosen):
            images.index_copy_(0, chosen, step(images.index_select(0, chosen)))
    return images


def _steps(settings: HiDiscSettings) -> list[tuple[Step, float]]:
    """Return each step with the probability that an image takes it."""
    flips, jitter = [(flip, 0.5) for flip in _FLIPS], settings.colour_jitter
    if settings.augmentation == "weak":
        return flips
    if settings.augmentation == "histology":  # It varies what a laboratory does: how the section lies, and its stain.
        return [
            *flips,
            (lambda images: images.mT, 0.5),
            (partial(crop, least_area=0.5), 1),
            (partial(jitter_colour, strength=_STAIN_JITTER if jitter is None else jitter), 1),
            (partial(transforms.rgb_to_grayscale, num_output_channels=3), 0.2),
        ]
    strong = [
        *_FLIPS,
        add_noise,
        *([partial(jitter_colour, strength=jitter)] if jitter else []),
        transforms.autocontrast,
        partial(transforms.solarize, threshold=0.2),
        partial(transforms.adjust_sharpness, sharpness_factor=2),
        partial(transforms.gaussian_blur, kernel_size=[5, 5], sigma=[1, 1]),
        tilt,
        crop,
        erase,
    ]
    return [(step, settings.augmentation_probability) for step in strong]


def add_noise(images: Tensor) -> Tensor:
    return images.addcmul(torch.randn_like(images), _draw(images, 0.01, 0.1).view(-1, 1, 1, 1)).clamp_(0, 1)


def jitter_colour(images: Tensor, *, strength: float) -> Tensor:
    """Scale brightness, contrast and saturation by up to `strength`, and turn hue by up to that many quarter turns."""
    brightness, contrast, saturation = (_draw(images, 1 - strength, 1 + strength).view(-1, 1, 1) for _ in range(3))
    to_yiq, in_yiq = _RGB_TO_YIQ.to(images), torch.eye(3).to(images).repeat(len(images), 1, 1)
    in_yiq[:, 1:, 1:] = saturation * _rotations(_draw(images, -strength, strength) * math.pi / 2)
    pixels = images.flatten(2)
    grey = (pixels.mean(dim=2) @ to_yiq[0]).view(-1, 1, 1)
    mixing = brightness * contrast * (to_yiq.inverse() @ in_yiq @ to_yiq)
    return (brightness * (1 - contrast) * grey).baddbmm(mixing, pixels).clamp_(0, 1).view_as(images)


def tilt(images: Tensor) -> Tensor:
    shifts = torch.stack([_draw(images, -share, share) for share in (0.1, 0.3)], dim=1)
    turns = _rotations(_draw(images, -10, 10).deg2rad())
    return grid_sample(images, _grid(images, turns, 2 * shifts), "nearest", "zeros", align_corners=False)


def crop(images: Tensor, *, least_area: float = 0.08) -> Tensor:
    centres, sizes = _rectangles(images, area=(least_area, 1), aspect=(3 / 4, 4 / 3))
    return grid_sample(images, _grid(images, sizes.diag_embed(), centres), "bilinear", "border", align_corners=False)


def erase(images: Tensor) -> Tensor:
    centres, sizes = _rectangles(images, area=(0.02, 0.33), aspect=(0.3, 3.3))
    places = torch.linspace(-1, 1, images.shape[-1], device=images.device)
    columns, rows = ((places - centres[..., None]).abs() > sizes[..., None]).unbind(dim=1)
    return images * (columns[:, None, None, :] | rows[:, None, :, None])


def _rectangles(images: Tensor, *, area: tuple[float, float], aspect: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Return centres from -1 to 1, and sizes as shares of the side. Both are x, then y."""
    stretch = _draw(images, *map(math.log, aspect)).exp()
    sizes = (_draw(images, *area)[:, None] * torch.stack([stretch, 1 / stretch], dim=1)).sqrt().clamp(max=1)
    return (2 * torch.rand_like(sizes) - 1) * (1 - sizes), sizes


def _grid(images: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
    return affine_grid(torch.cat([matrices, shifts[..., None]], dim=2), list(images.shape), align_corners=False)


def _rotations(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=1).view(-1, 2, 2)


def _draw(images: Tensor, low: float, high: float) -> Tensor:
    return images.new_empty(len(images)).uniform_(low, high)
