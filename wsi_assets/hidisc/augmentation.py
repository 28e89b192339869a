"""The paper's weak and strong augmentations. Each image of a batch is treated on its own."""

from collections.abc import Callable

import torch
from torchvision.transforms import v2

from wsi_assets.recipes import HiDiscSettings


def augmenter(settings: HiDiscSettings, side_px: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function of images in [0, 1], shaped [n, 3, side, side]. It draws on PyTorch's random state."""
    if settings.augmentation == "weak":
        return _flip
    jitter = settings.colour_jitter
    steps = [
        v2.RandomHorizontalFlip(1),
        v2.RandomVerticalFlip(1),
        _add_noise,
        *([v2.ColorJitter(jitter, jitter, jitter, jitter / 4)] if jitter else []),
        v2.RandomAutocontrast(1),
        v2.RandomSolarize(0.2, 1),
        v2.RandomAdjustSharpness(2, 1),
        v2.GaussianBlur(5, 1),
        v2.RandomAffine(10, translate=(0.1, 0.3)),
        v2.RandomResizedCrop(side_px),
        v2.RandomErasing(1),
    ]
    chain = v2.Compose([v2.RandomApply([step], settings.augmentation_probability) for step in steps])
    return lambda images: torch.stack([chain(image) for image in images])


def _flip(images: torch.Tensor) -> torch.Tensor:
    for axis in (2, 3):
        images = torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(axis), images)
    return images


def _add_noise(image: torch.Tensor) -> torch.Tensor:
    return (image + torch.randn_like(image) * (0.01 + 0.09 * torch.rand(()).item())).clamp(0, 1)
