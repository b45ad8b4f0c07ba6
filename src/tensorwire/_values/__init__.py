"""What can travel: trees, dtypes, and the arrays of each library, on the host or on a GPU."""
