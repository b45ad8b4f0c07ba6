"""A parameter server: values that several ranks read and update, each update whole or not at all.

with tw.init() as comm:
    if comm.rank == 0:
        params.Server(comm, {"weights": np.zeros(10)}).serve()
    else:
        with params.Client(comm) as client:
            client.add("weights", np.ones(10))
            client.join()
"""

from tensorwire.params._client import Client
from tensorwire.params._server import Server

__all__ = ["Client", "Server"]
