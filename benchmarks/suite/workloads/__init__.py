"""Each workload takes a `Trial`, checks the data that it moved, and returns a figure.

Less is better in all of them, and the worst rank's figure counts.
"""
