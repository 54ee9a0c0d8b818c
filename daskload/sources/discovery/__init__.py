"""From addresses to files, and from files to their format."""
