"""The formats that `export` writes. A module here that defines `EXPORTS` is found and offered."""
