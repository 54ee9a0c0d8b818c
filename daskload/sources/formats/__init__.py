"""Outside formats. A module here that defines `FORMAT` is found and offered; see common/base.py."""
