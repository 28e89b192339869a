"""One file per stage, in `slide`, `experiment` and `scan`. Each declares its inputs, its tables and how it is made.

Planning imports every file of those three, so PyTorch and the other slow libraries are imported where they are used.
The code that stages share is in `common`, `training`, `results` and `reporting`, which planning does not search.
"""
