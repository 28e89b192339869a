"""What several stages do: training, predicting and judging. Planning imports none that needs PyTorch."""
