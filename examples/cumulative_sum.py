"""The cumulative sum down the columns of a matrix that is split over ranks.

    tensorwire run -n 4 examples/cumulative_sum.py --split rows

With `--axis 1` it runs along the rows instead. Where the sum crosses the split, each rank adds the
totals of the ranks before it, which one exclusive `scan` gives.
"""

import argparse

import numpy as np

import tensorwire as tw


def cumulative_sum(comm, block, axis, split_axis):
    sums = block.cumsum(axis)
    if axis == split_axis:
        sums += comm.scan(block.sum(axis, keepdims=True), exclusive=True)
    return sums


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=2, default=[2001, 1003])
    parser.add_argument("--split", choices=["rows", "columns"], nargs="+", default=["rows"])
    parser.add_argument("--axis", type=int, choices=[0, 1], nargs="+", default=[0])
    options = parser.parse_args()
    with tw.init() as comm:
        for split in options.split:
            split_axis, blocks = ["rows", "columns"].index(split), None
            if comm.rank == 0:
                matrix = np.random.default_rng(0).integers(-100, 100, options.shape)
                blocks = np.array_split(matrix, comm.size, split_axis)
            block = comm.scatter(blocks)
            for axis in options.axis:
                parts = comm.gather(cumulative_sum(comm, block, axis, split_axis))
                if comm.rank == 0:
                    result = np.concatenate(parts, split_axis)
                    np.testing.assert_array_equal(result, matrix.cumsum(axis))
                    print(f"split by {split}, summed along axis {axis}: equal to NumPy's")


if __name__ == "__main__":
    main()
