"""Other loaders. They run in environments of their own, which do not hold daskload.

Each module has `write`, which stores a `Shuffled` matrix in the peer's format, and `open_epoch`.
"""
