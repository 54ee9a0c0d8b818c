"""HDF5 files and Zarr stores, which hold arrays by path and are indexed alike."""
