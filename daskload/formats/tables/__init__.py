"""Fields from the columns of a table: what a user may ask for, and how each kind is read."""
