"""docs/guides/ray.md, on the Ray cluster of two test hosts."""

import pytest
import ray
from ray.util import collective
from support.ray_actors import keys_in_ray, on_all, ship_by_value

pytestmark = pytest.mark.interop

ship_by_value(__name__)


@pytest.fixture
def drive(cluster, capsys):
    """Run blocks as one driver, and check that it prints what its last comment says."""
    names = {"__name__": "__main__"}

    def run(blocks):
        code = "".join(blocks)
        exec(code, names)
        assert code.rpartition("# ")[2].strip() in capsys.readouterr().out.splitlines()
        assert keys_in_ray() == []

    yield run
    for value in [*names.values(), *names.get("workers", [])]:
        if isinstance(value, ray.actor.ActorHandle):
            ray.kill(value)


def test_ray_actors_share_a_communicator(drive, snippets):
    drive(snippets)


def test_ray_collective_takes_the_backend_by_name(actors, snippets):
    def body(rank, code):
        exec(code, names := {"rank": rank, "world_size": 3})
        collective.destroy_collective_group()
        return names["x"].tolist()

    assert on_all(actors, body, *snippets) == [[3] * 4] * 3


def test_ray_carries_a_marked_methods_tensors(drive, snippets):
    drive(snippets)


def test_a_killed_ray_actor_comes_back_last(drive, snippets):
    drive(snippets)
