"""What several stages do with PyTorch and the other slow libraries. Planning does not import it."""
