"""The `daskload` command."""
