"""From labels and probabilities to metrics and their intervals."""
