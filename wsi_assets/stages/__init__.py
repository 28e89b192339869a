"""One file per stage, in `slide`, `experiment` and `scan`. Each declares its inputs, its tables and how it is made.

Planning imports every one of them, so PyTorch and the other slow libraries are imported where they are used.
"""
