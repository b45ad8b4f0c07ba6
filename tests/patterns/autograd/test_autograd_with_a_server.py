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
