"""Files on any filesystem: locations, errors, retries, locks and the commit protocol."""
