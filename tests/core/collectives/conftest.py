import pytest
from support.forker import Forker
from support.ranks import rank_forker  # noqa: F401


def _with_communicator(place, fn, *args):
    import tensorwire as tw

    with tw.init(place.rank, place.size, f"file://{place.folder}/store", timeout=100) as comm:
        comm.meet = place.meet
        return fn(comm, *args)


@pytest.fixture(scope="package")
def run():
    """`run(size, fn, *args)` returns each rank's `fn(comm, *args)`."""
    with Forker("numpy", "numpy.testing", "ml_dtypes", "tensorwire") as forker:
        yield lambda size, *call, **options: forker.run(size, _with_communicator, *call, **options)
