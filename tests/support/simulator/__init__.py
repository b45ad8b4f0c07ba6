"""A GPU for tests, under stand-ins for CuPy and for torch's CUDA support.

The product runs on it unchanged. Its streams do their work as late as they may and out of step,
its allocator overwrites what is freed, and reading one of its addresses crashes the process.
"""
