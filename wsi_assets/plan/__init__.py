"""From a study to its tasks and their content keys: what is wanted, what is stale and why, and what is current."""
