"""Measures tensorwire beside Open MPI, MPICH, Intel MPI and gloo. See benchmarks/README.md."""
