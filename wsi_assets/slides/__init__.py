"""From a slide file to tissue, patch coordinates and pixels. Coordinates are level-0 pixels, x then y."""
