"""Assets, checks, sensors and the ways to run them. No other package imports Dagster."""
