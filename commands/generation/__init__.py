"""The input rows, the batched requests and the output formats of `generate`."""
