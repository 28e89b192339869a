"""The pathology: one file per asset, in `slide`, `experiment` and `scan`. `plan` says which of them a study wants.

Planning imports every file of those three, so PyTorch and the other slow libraries are imported where they are used.
"""
