"""A server beside the job, and clients that connect, get checked answers, and leave."""

import contextlib

from support.children import DEADLINE
from system.chaos.elastic.mail import TAGS
from system.chaos.elastic.reports import Visited
from system.chaos.party import Party
from system.chaos.traffic import make_message, number_of

import tensorwire as tw


class Server(Party):
    def __init__(self, address):
        super().__init__(address)
        self.comm = tw.listen(address)

    def run(self):
        server, last = self.comm, {}
        while True:
            words, status = server.recv_from(tw.ANY, tw.ANY, timeout=None)
            client, number = status.source, number_of(words, status.tag, status.source)
            if client in (peers := server.peers):  # Of one that has gone, some may be missing.
                assert number == last.get(client, 0) + 1, f"client {client}'s {number} came early"
            last = {peer: last.get(peer, 0) for peer in peers} | {client: number}
            with contextlib.suppress(tw.PeerLostError):
                server.isend(make_message(status.tag, number, ~client & 0xFFFF), client, status.tag)


class Client(Party):
    def __init__(self, address, seed, report):
        super().__init__(seed)
        self._address, self._report = address, report

    def run(self):
        try:
            while True:
                with tw.connect(self._address, timeout=DEADLINE) as client:
                    answers = self._visit(client)
                self._report(Visited(answers))
        except tw.PeerLostError:
            self._report(Visited(None))

    def _visit(self, client):
        number = 0
        for _ in range(self.random.choice((1, 3, 10))):
            tags = self.random.choices(TAGS, k=self.random.choice((1, 4)))
            for offset, tag in enumerate(tags, 1):
                client.send(make_message(tag, number + offset, client.rank), 0, tag)
            self.nap(0.2)
            for tag in tags:
                number += 1
                words, status = client.recv_from(0, tw.ANY)
                came = status.tag, number_of(words, status.tag, ~client.rank & 0xFFFF)
                # An answer that was only offered is lost with the server, and later ones are not.
                assert came == (tag, number) or client.lost, f"{came} came for {tag, number}"
        return number
