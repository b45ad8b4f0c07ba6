"""Starting the ranks of a job on this host: `tensorwire run` and `tw.spawn`."""

from tensorwire._tools.launch.spawning import spawn

__all__ = ["spawn"]
