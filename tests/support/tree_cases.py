"""Random trees for `all_reduce`, and what must become of them."""

import functools
import operator
import random

import ml_dtypes  # noqa: F401 (It teaches NumPy the name bfloat16.)
import numpy as np
from support.collective_cases import shared

_FLOATS = ["float16", "bfloat16", "float32", "float64"]
_INTEGERS = ["bool", "uint8", "int16", "int64"]
_OPS = {  # What combines two arrays and two numbers, and the dtypes.
    "sum": (np.add, operator.add, [*_FLOATS, *_INTEGERS, "complex64"]),
    "mean": (np.add, operator.add, _FLOATS),
    "max": (np.maximum, max, _FLOATS + _INTEGERS),
    "prod": (np.multiply, operator.mul, [*_FLOATS, *_INTEGERS, "complex128"]),
    "min": (np.minimum, min, _FLOATS + _INTEGERS),
    "and": (np.bitwise_and, operator.and_, _INTEGERS),
    "or": (np.bitwise_or, operator.or_, _INTEGERS),
    "xor": (np.bitwise_xor, operator.xor, _INTEGERS),
}
_MAKERS = [
    np.array,
    shared,
    lambda x: np.array(x, order="F"),
    lambda x: np.repeat(x, 2, -1)[..., ::2],
]
_SHAPES = [(), (0,), (2, 0), (1,), (7,), (3, 5), (2, 3, 4), (700,), (33, 100), (70_001,)]


class TreeCase:
    """Its terms are small whole numbers, so that their order cannot change a result."""

    def __init__(self, seed, size):
        self._seed, self._size, self.op = seed, size, [*_OPS][seed % len(_OPS)]
        self._ufunc, self._operator, self._dtypes = _OPS[self.op]
        self._form = self._container(random.Random(seed), 0)

    def _container(self, dice, depth):
        items = [self._node(dice, depth + 1) for _ in range(dice.randrange(4 if depth else 12))]
        keys = dice.sample([*"abcdefgh", 0, 1, 2.5, None, b"a", ("a", 1)], len(items))
        return dice.choice([items, tuple(items), dict(zip(keys, items, strict=True))])

    def _node(self, dice, depth):
        """A leaf is an array with a row for each rank, or a function of the rank."""
        draw = dice.random()
        if draw < 0.2 and depth < 3:
            return self._container(dice, depth)
        if draw < 0.25:
            return None
        if draw < 0.4:
            return [dice.randrange(-(2**70), 2**70) for _ in range(self._size)].__getitem__
        shape = (self._size, *dice.choice(_SHAPES))
        terms = np.random.default_rng(dice.getrandbits(32)).integers(0, 3, shape, np.int8)
        return terms.astype(dice.choice(self._dtypes))

    def tree(self, rank):
        """With its own order of keys, and its own kinds of memory."""
        dice = random.Random(self._seed * 1000 + rank)

        def build(form):
            if isinstance(form, dict):
                return {key: build(form[key]) for key in dice.sample([*form], len(form))}
            if isinstance(form, list | tuple):
                return type(form)(map(build, form))
            if isinstance(form, np.ndarray):
                own = form[rank, ...]
                return (dice.choice(_MAKERS) if own.ndim and own.size else np.array)(own)
            return form and form(rank)

        return build(self._form)

    def check(self, tree, result):
        self._check(self._form, tree, result)

    def _check(self, form, tree, result):
        if isinstance(form, dict | list | tuple):
            assert type(result) is type(form) and len(result) == len(form), self._seed
            for key in form if isinstance(form, dict) else range(len(form)):
                self._check(form[key], tree[key], result[key])
        elif isinstance(form, np.ndarray):
            total = functools.reduce(self._ufunc, form)
            if self.op == "mean":
                total = (total.astype("f8") / self._size).astype(form.dtype)
            assert result is tree and np.array_equal(result, total), self._seed
        elif form is None:
            assert result is None
        else:
            total = functools.reduce(self._operator, map(form, range(self._size)))
            assert result == (total / self._size if self.op == "mean" else total), self._seed
