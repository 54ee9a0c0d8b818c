"""Reads HDF5 files and Zarr stores, which both hold arrays by path and are indexed alike."""
