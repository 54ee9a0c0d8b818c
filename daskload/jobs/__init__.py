"""The work behind each function in `api.py`."""
