"""Stores the rows that share a key together: `keys.py` orders them, and `slots.py` sorts them."""
