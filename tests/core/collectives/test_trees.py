"""Broadcasts of trees among three ranks or more, where a tree moves in pieces after its head."""

import numpy as np
import pytest
from support.collective_cases import is_same, shared
from support.ranks import KIB, ranks

import tensorwire as tw


def state(count, seed, layout, extra_leaves=0):
    """The same keys with each `layout`, but in another order and with other strides."""
    random = np.random.default_rng(seed)
    tied, matrix = random.random(count, "f4"), random.random((count // 5, 3))
    tree = {
        "embedding": tied,
        "flags": random.integers(0, 255, 7, "u1"),
        "layers": [{"weight": matrix, "empty": np.zeros((0, 3))}, (random.random(count + 1),)],
        "head": tied,
        **{f"bias of layer {n:0100}": random.random(1) for n in range(extra_leaves)},
    }
    if layout % 4 == 1:
        tree["layers"][0] = {"empty": np.zeros((0, 3)), "weight": np.asfortranarray(matrix)}
    elif layout % 4 == 2:
        tree["embedding"] = tree["head"] = np.repeat(tied, 2)[::2]
    elif layout % 4 == 3:
        tree["embedding"], tree["head"] = shared(tied), tied[::-1].copy()[::-1]
    items = [*tree.items()]
    return dict(items[layout:] + items[:layout])


@ranks(4)
def test_each_rank_may_have_its_own_order_and_strides(comm):
    # The last two have a description that is too long for a post.
    for count, extra in (10, 0), (1500, 0), (1600, 0), (70_001, 0), (10, 1500), (9000, 1500):
        for root in range(4):
            # Where the root's leaves are not tied, nobody's may be.
            tree = state(count, comm.rank, 3 if root == 3 else comm.rank, extra)
            expected = state(count, root, 0, extra)
            assert is_same(comm.broadcast(tree, root), expected)
            assert comm.ibroadcast_into(tree, root).wait() is tree
            assert is_same(tree, expected)


@ranks(3, paths=["shm", "tcp"])
def test_a_payload_may_end_anywhere_near_the_end_of_a_piece(comm):
    for nbytes in (edge + step for edge in (32 * KIB, 64 * KIB, 512 * KIB) for step in (-1, 0, 1)):
        data = np.random.default_rng(nbytes).integers(1, 256, nbytes, "u1")
        memory = np.zeros(nbytes + 1, "u1")
        comm.broadcast_into([data if comm.rank == 1 else memory[:-1]], 1)
        assert comm.rank == 1 or ((memory[:-1] == data).all() and memory[-1] == 0)
        assert comm.broadcast(data.tobytes(), 2) == data.tobytes()


MISFITS = {
    "key": lambda count: {"a": np.zeros(count), "c": np.zeros(2)},
    "dtype": lambda count: {"a": np.zeros(count, "i8"), "b": np.zeros(2)},
    "shape": lambda count: {"a": np.zeros(2), "b": np.zeros(count)},
    "shorter": lambda count: {"a": np.zeros(count // 100), "b": np.zeros(2)},
    "longer": lambda count: {"a": np.zeros(count * 10), "b": np.zeros(2)},
}


@ranks(3, paths=["shm", "tcp"])
def test_a_misfit_is_left_untouched_and_the_others_are_right_or_raise(comm):
    for count in 1000, 200_000:
        for kind, misfit in MISFITS.items():
            for odd in 1, 2:
                group, right = comm.group(range(3)), {"a": np.ones(count), "b": np.ones(2)}
                tree = {key: leaf * (comm.rank == 0) for key, leaf in right.items()}
                tree = misfit(count) if comm.rank == odd else tree
                with pytest.raises(tw.MismatchError):
                    group.broadcast_into(tree)
                    assert comm.rank != odd and is_same(tree, right), kind
                    group.barrier()
                assert comm.rank != odd or not any(leaf.any() for leaf in tree.values()), kind
                comm.barrier()  # To drop a group is to be lost in it.
