"""Where on a slide a prediction came from: scoring windows, drawing them, and exchanging regions with viewers."""

FOR_QUPATH = "qupath.geojson"
"""In a scored scan's heatmap: its tissue with its score, its hottest regions and its patches."""
