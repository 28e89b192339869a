"""`wsi-assets demo`: a small study of synthetic slides, run as any other is."""
