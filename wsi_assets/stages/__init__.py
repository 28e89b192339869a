"""The work behind each asset, and the worker processes that do it.

A stage is a module named after its asset, with one function, `make(order, draft)`: it loads what the order
names, computes, saves into the draft and returns a summary. `orders` says what each stage is given.
"""
