"""The k-means tree, the hash codes and their kernels: arrays in, arrays out, with no I/O and no keys."""
