"""The stages that take slides to features, and those that sum up a cohort's slides.

Each stage takes its inputs from a scope in its `of`, and does its work in `make`. A slide's way, in reading order:

- `tissue_mask.py` opens (`slides/opening.py`, `slides/openslide_file.py`) and segments it (`slides/segmentation.py`).
- `patch_bag.py` lays patches over the mask (`slides/patches.py`).
- `features.py` streams them (`encoders/feeding.py`) through the export
  (`encoders/onnx_encoder.py`) of a network (`encoders/network.py`). `bags/writing.py` stores the result.
"""
