"""What several stages do: training, predicting and judging. Planning imports only `predictions` and `metric_rows`."""
