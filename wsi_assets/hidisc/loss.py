"""The contrastive loss at the three levels of the hierarchy."""

import torch


def level_losses(embeddings: torch.Tensor, ancestors: torch.Tensor, *, temperature: float) -> torch.Tensor:
    """Return one loss per level. `ancestors` [levels, images] holds real ids, so a repeat is a positive.

    An image without a positive is left out of that level's mean.
    """
    unit = torch.nn.functional.normalize(embeddings.float(), dim=1)
    itself = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    log_shares = (unit @ unit.T / temperature).masked_fill(itself, -torch.inf).log_softmax(dim=1).masked_fill(itself, 0)
    positives = (ancestors[:, :, None] == ancestors[:, None, :]) & ~itself
    counts = positives.sum(dim=2)
    per_image = -(log_shares * positives).sum(dim=2) / counts.clamp(min=1)
    return per_image.sum(dim=1) / (counts > 0).sum(dim=1).clamp(min=1)
