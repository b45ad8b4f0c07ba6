"""Gradients flow between a server and clients that come later."""

from support.ranks import in_thread, ranks
from support.stars import connect, listen

import tensorwire as tw


@ranks(1, joins=False, torch=True)
def test_each_client_gets_its_own_gradient(side):
    import torch

    from tensorwire import autograd

    def serve(server):
        for factor in (2.0, 3.0, 4.0):
            (autograd.recv(server, tw.ANY) * factor).sum().backward()

    with listen() as server:
        serving = in_thread(serve, server)
        for factor in (2.0, 3.0, 4.0):
            x = torch.ones(5, requires_grad=True)
            with connect(server) as client:
                autograd.send(client, x, 0).backward()
            assert x.grad.tolist() == [factor] * 5
        serving.result()


@ranks(1, joins=False, torch=True, paths=["shm"])
def test_error_feedback_goes_with_its_client(side):
    import torch

    from tensorwire import autograd
    from tensorwire.autograd._groups import groups_of

    def serve(server):
        autograd.recv(server, tw.ANY, codec=tw.codecs.TopK(0.5)).sum().backward()

    with listen() as server:
        for _ in range(5):
            serving = in_thread(serve, server)
            with connect(server) as client:
                autograd.send(client, torch.ones(4, requires_grad=True), 0).backward()
                serving.result()
        assert [peer for _, peer, _ in groups_of(server)._streams] == [5]
