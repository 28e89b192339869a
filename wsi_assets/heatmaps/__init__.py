"""Where on a slide a prediction came from: scoring windows, drawing them, and exchanging regions with viewers."""
