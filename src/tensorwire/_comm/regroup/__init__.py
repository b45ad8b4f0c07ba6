"""A regroup that has something to do. One that has not is native, and ends with a barrier."""
