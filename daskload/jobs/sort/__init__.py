"""The external sort, which brings rows' fields together in stored order."""
