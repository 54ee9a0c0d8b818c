"""The steps of `transform`, the statistics that fit them, and their stored form."""
