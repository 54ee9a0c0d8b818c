"""Reads text files in ranges, and parses the lines, cells and numbers in them."""
