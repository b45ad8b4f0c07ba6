"""Tests whose body is what each client of a parameter server runs."""

import functools

from support.ranks import ranks

from tensorwire import params


def clients(count, servers=1, make=dict, paths=("shm",), **options):
    """Run `body(comm, client)` on `count` ranks, after `servers` ranks that serve.

    `make()` returns the servers' arguments. The other options are those of `ranks`.
    """

    def decorate(body):
        def run(comm):
            comm.side.meet()  # Nobody may be stopped while another is still joining.
            if comm.rank < servers:
                params.Server(comm, servers=range(servers), **make()).serve()
                return
            comm.client = params.Client(comm, range(servers))
            body(comm, comm.client)
            if comm.rank not in options.get("killed", ()):
                comm.client.close()

        functools.update_wrapper(run, body, assigned=["__module__"])
        del run.__wrapped__
        return ranks(servers + count, paths=paths, **options)(run)

    return decorate


def key_on(server, servers, prefix="key"):
    """A key that this one of the first ranks holds."""
    names = (f"{prefix}{number}" for number in range(1000))
    return next(key for key in names if params._protocol.owner_of(key, [*range(servers)]) == server)
