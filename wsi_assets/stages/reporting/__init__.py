"""What the stages of heatmaps and reports use to choose slides, draw them and describe an experiment."""
