"""Errors, blocks of sparse rows, and the compiled kernels that every layer shares."""
