"""Reading text in ranges, and the numbers in it."""
