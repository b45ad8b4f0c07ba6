"""What somebody who reads the network between two hosts can see."""

import socket

import numpy as np
import pytest
from support.children import tell
from support.hosts import SECRET

import tensorwire as tw

pytestmark = pytest.mark.slow
CANARY = b"a canary in the payload "
# From a payload, a description, the store's requests, a join's messages and the plain handshake.
TELLTALES = [CANARY, b"canary_weights", b"tensorwire/default/leader", b'"version"', b"twcall"]
LAST = b"the end of the capture"


def capture():
    every_protocol, force_receive_buffer = 3, 33
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sock:
        sock.setsockopt(socket.SOL_SOCKET, force_receive_buffer, 64 << 20)
        sock.bind(("eth0", every_protocol))
        tell()
        packets = bytearray()
        while LAST not in (packet := sock.recv(1 << 18)):
            packets += packet
        return bytes(packets)


def end_capture(address):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.sendto(LAST, (address, 9))


def rank():
    value = {"canary_weights": np.frombuffer(CANARY * 20_000, "u1"), "small": CANARY}
    with tw.init() as comm:
        return all(
            one["canary_weights"].tobytes() == CANARY * 20_000 for one in comm.all_gather(value)
        )


@pytest.mark.parametrize(("encrypt", "visible"), [("on", []), ("off", TELLTALES)])
def test_a_capture_shows_plain_text_only_without_encryption(network, encrypt, visible):
    net = network(2)
    a, b = net.hosts
    capturing = b.start(capture)
    capturing.hear()
    ranks = net.job(rank, [a, a, b], env={"TENSORWIRE_ENCRYPT": encrypt})
    assert all(each.result() for each in ranks)
    a.start(end_capture, b.address).result()
    packets = capturing.result()
    assert len(packets) > 2 * 20_000 * len(CANARY)
    assert [text for text in [*TELLTALES, SECRET.encode()] if text in packets] == visible
