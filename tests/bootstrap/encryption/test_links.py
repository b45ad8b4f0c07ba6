"""What only an encrypted link does. The conformance suite has the rest."""

import contextlib
import ctypes
import socket
import threading

import numpy as np
import pytest
from support.children import DEADLINE, wait_until
from support.ranks import KIB, MIB, in_thread, is_pattern, pattern, ranks
from support.stars import listen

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


HEADER_BYTES = 5
PADDING_BYTES = 16 * KIB + 256
# Bits of a header, counted from its first. This one adds 16 KiB to the length.
RAISES_LENGTH = 25


class Lane:
    """One direction of a `RecordRelay`."""

    def __init__(self):
        self.meddle = None  # Called once, to send the next record that is longer than `over`.
        self.over = 0
        self.carried = 0

    def flip(self, bit, over=0):
        def send_flipped(record, target):
            record[bit // 8] ^= 0x80 >> bit % 8
            target.sendall(record)

        self.over, self.meddle = over, send_flipped

    def pump(self, source, target):
        with contextlib.suppress(OSError), source.makefile("rb") as stream:
            while header := stream.read(HEADER_BYTES):
                record = bytearray(header + stream.read(int.from_bytes(header[3:])))
                self.carried += len(record)
                if self.meddle and len(record) > self.over:
                    meddle, self.meddle = self.meddle, None
                    meddle(record, target)
                else:
                    target.sendall(record)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class RecordRelay:
    """Stands between one client and its server, and passes on whole records."""

    def __init__(self, address):
        self.up, self.down = Lane(), Lane()
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = sockets.describe(listener.getsockname())
        in_thread(self._serve, listener, ("127.0.0.1", int(address.rpartition(":")[2])))

    def _serve(self, listener, address):
        with listener, listener.accept()[0] as near, socket.create_connection(address) as far:
            down = in_thread(self.down.pump, far, near)
            self.up.pump(near, far)
            down.result()


def client_through_relay(server):
    """Nothing is under way between the two when this returns."""
    relay = RecordRelay(server.address)
    client = tw.connect(relay.address, timeout=DEADLINE)
    client.send("ping", 0)
    server.send(server.recv(client.rank), client.rank)
    client.recv(0)
    return client, relay


def is_lost(comm, peer, why="its encrypted connection failed"):
    with pytest.raises(tw.PeerLostError, match=why):
        comm.recv(peer)
    return True


@pytest.mark.parametrize("lane", ["up", "down"])
@ranks(1, paths=["tls"], joins=False)
def test_any_flipped_bit_in_the_last_header_loses_the_peer(side, lane):
    with listen() as server:
        links = [client_through_relay(server) for _ in range(8 * HEADER_BYTES)]
        for bit, (client, relay) in enumerate(links):
            getattr(relay, lane).flip(bit, over=KIB)
            sender, peer = (client, 0) if lane == "up" else (server, client.rank)
            sender.send(pattern(KIB), peer)
        for client, _ in links:
            assert is_lost(server, client.rank) if lane == "up" else is_lost(client, 0)
            client.abort()


@ranks(1, paths=["tls"], joins=False)
def test_lengths_that_are_raised_in_both_directions_lose_the_peer(side):
    with listen() as server:
        client, relay = client_through_relay(server)
        relay.up.flip(RAISES_LENGTH)
        relay.down.flip(RAISES_LENGTH)
        client.send(1, 0)
        server.send(1, 1)
        # One finds the damage, and the other may then see only the connection's end.
        assert is_lost(server, 1, why=None) and is_lost(client, 0, why=None)
        client.abort()


@ranks(1, paths=["tls"], joins=False)
def test_small_messages_do_not_keep_a_damaged_record_waiting(side):
    with listen() as server:
        client, relay = client_through_relay(server)
        relay.up.flip(RAISES_LENGTH)
        with pytest.raises(tw.PeerLostError):
            for _ in range(60):  # Together they are far from completing it.
                client.send(1, 0)
                with contextlib.suppress(tw.TimeoutError):
                    client.recv(0, timeout=0.3)
        assert is_lost(server, 1)
        client.abort()


@ranks(2, paths=["tls"], joins=False)
def test_a_transfer_with_a_damaged_end_fails_while_its_sender_holds_the_gil(side):
    tail = 12 * KIB  # No record before the last is both this long and short of full.
    if side.rank == 1:
        with tw.connect(side.hear(0), timeout=DEADLINE) as client:
            client.send(pattern(MIB + tail), 0)
            word = side._from[0].fileno()
            ctypes.PyDLL(None).poll((ctypes.c_int * 2)(word, 1), 1, int(DEADLINE * 1000))
            assert side.has_word(0)
        return
    with listen() as server:
        relay = RecordRelay(server.address)

        def lengthen_the_last(record, target):
            if len(record) > 16 * KIB:
                relay.up.meddle = lengthen_the_last
            else:
                record[3] |= 0x08
            target.sendall(record)

        relay.up.over, relay.up.meddle = tail, lengthen_the_last
        side.tell(1, relay.address)
        got = np.zeros(MIB + tail, np.uint8)
        with pytest.raises(tw.PeerLostError, match="its encrypted connection failed"):
            server.recv_into(got, server.accept())
        side.tell(1)


@ranks(2, paths=["tls"], joins=False)
def test_a_sender_that_is_stopped_inside_a_record_is_not_lost(side):
    """The request for padding finds its output half written."""
    nbytes = 32 * MIB
    if side.rank == 1:
        with tw.connect(side.hear(0), timeout=DEADLINE) as client:
            assert is_pattern(client.sendrecv(pattern(nbytes), 0, 0), nbytes, 1)
            side.meet()
        return
    with listen() as server:
        relay = RecordRelay(server.address)
        halved, resumed = threading.Event(), threading.Event()

        def send_in_halves(record, target):
            target.sendall(record[:KIB])
            halved.set()
            resumed.wait(DEADLINE)
            target.sendall(record[KIB:])

        relay.up.over, relay.up.meddle = 16 * KIB, send_in_halves
        side.tell(1, relay.address)
        receiving = server.irecv(server.accept())
        assert halved.wait(DEADLINE)
        with side.stopped(1):
            wait_until(lambda: relay.down.carried >= PADDING_BYTES)
            sending = server.isend(pattern(nbytes, 1), 1)
            with pytest.raises(tw.TimeoutError):
                receiving.wait(2)
            assert relay.down.carried < 2 * PADDING_BYTES, "it asks only once"
        resumed.set()
        assert is_pattern(receiving.wait(), nbytes)
        sending.wait()
        side.meet()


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
