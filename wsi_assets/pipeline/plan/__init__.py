"""From a study to its tasks, and which of them are stale. It starts nothing and writes no result."""
