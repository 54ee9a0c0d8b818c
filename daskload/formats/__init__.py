"""The formats that daskload reads and writes. Each module or package is found by itself."""
