"""What a release did, observed through its public names only, so that any release can run it."""
