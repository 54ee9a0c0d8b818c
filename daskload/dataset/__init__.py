"""Stored datasets and views of them."""
