"""The stages that take features and labels to a tested model."""
