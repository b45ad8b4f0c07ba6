"""What only an encrypted link does. The conformance suite has the rest."""

import contextlib
import socket

import numpy as np
import pytest
from support.ranks import KIB, MIB, in_thread, is_pattern, pattern, ranks

import tensorwire as tw
from tensorwire._bootstrap.net import sockets, tls


class Relay:
    """Carries this process's TCP connections, and can flip a bit in what it sends."""

    def __init__(self):
        self.flip_after = None  # So many more bytes.
        self.sent = bytearray()
        connect = sockets.connect

        async def connect_through_relay(address):
            if isinstance(address, str):
                return await connect(address)
            listener = socket.create_server(("127.0.0.1", 0))
            in_thread(self._serve, listener, address)
            return await connect(listener.getsockname())

        sockets.connect = connect_through_relay

    def _serve(self, listener, address):
        with listener, listener.accept()[0] as near, socket.create_connection(address) as far:
            in_thread(self._pump, far, near, lambda data: None)
            self._pump(near, far, self._meddle)

    def _pump(self, source, target, meddle):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                meddle(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def _meddle(self, data):
        self.sent += data
        if self.flip_after is not None:
            if 0 <= self.flip_after < len(data):
                data[self.flip_after] ^= 0x80
            self.flip_after -= len(data)


# A record's type, version and length, then an offer, and then the middle of a payload.
@pytest.mark.parametrize("place", [0, 1, 3, 10, MIB])
@ranks(2, paths=["tls"], joins=False)
def test_a_flipped_bit_loses_the_peer_and_delivers_nothing_wrong(side, place):
    relay, sent = Relay() if side.rank == 1 else None, pattern(2 * MIB)
    with side.join() as comm:
        comm.barrier()
        side.meet()
        if comm.rank == 1:
            relay.flip_after = place
            with pytest.raises(tw.PeerLostError):
                comm.send(sent, 0)
                comm.recv(0)
            return
        got = np.zeros_like(sent)
        with pytest.raises(tw.PeerLostError, match=r"its encrypted connection failed: \w"):
            comm.recv_into(got, 1)
        assert np.all((got == sent) | (got == 0)) and not got[place:].any()


@ranks(2, paths=["tls"], joins=False)
def test_keys_change_under_way(side):
    tls.RECORDS_PER_KEY = 3
    relay, peer = Relay() if side.rank == 1 else None, 1 - side.rank
    with side.join() as comm:
        for seed, nbytes in enumerate([10, 20 * KIB, 3 * MIB, 10] * 5):
            sending = comm.isend(pattern(nbytes, seed), peer)
            assert is_pattern(comm.recv(peer), nbytes, seed)
            sending.wait()
        comm.barrier()
        side.meet()
    key_update = b"\x17\x03\x03\x00\x16"  # The header of a record that holds five bytes.
    assert relay is None or relay.sent.count(key_update) >= 15 * MIB // (3 * 16 * KIB)


@ranks(3, paths=["tls"])
def test_a_burst_that_was_read_at_once_is_delivered_whole(comm):
    """With several links only epoll says which to poll, and it cannot see what was read."""
    if comm.rank == 1:
        with comm.side.stopped(0):
            for seed in range(50):
                comm.send(pattern(KIB, seed), 0, tag=seed)
    comm.side.meet()
    if comm.rank == 0:
        assert all(is_pattern(comm.recv(1, seed), KIB, seed) for seed in reversed(range(50)))
