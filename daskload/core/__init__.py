"""What every other package builds on: rows, schemas, the gather, kernels, errors and threads."""
