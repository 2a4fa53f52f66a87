"""The kernels that split records into words and compare them, and the arrays that they share."""
