import contextlib
import dataclasses
import select
import shutil
import socket
import socketserver
import ssl
import threading
import time

import pytest
from consortia import edit_kit, write_kits

from tff_ad import UserError
from tff_ad.sites import credentials, messages, transport
from tff_ad.sites.kits import Kit
from tff_ad.sites.messages import Message
from tff_ad.sites.transport import CoordinatorTransport, SiteTransport


@pytest.fixture
def kits(tmp_path):
    return write_kits(tmp_path / "kits")


@contextlib.contextmanager
def connect(coordinator_kit, site_kit):
    with (
        contextlib.closing(CoordinatorTransport(coordinator_kit)) as coordinator,
        contextlib.closing(SiteTransport(site_kit)) as site,
    ):
        yield coordinator, site


def send_until_received(coordinator, site, payload=b"heartbeat", timeout_seconds=20):
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        site.send(payload)
        if received := coordinator.receive(0.3):
            return received
    return None


def test_site_is_identified_by_its_key_and_reconnects(kits):
    coordinator_kit = Kit.load(kits / "coordinator", True)
    # A caller who sends nothing must not block the others.
    with connect(coordinator_kit, Kit.load(kits / "north", False)) as (coordinator, site):
        with socket.create_connection(coordinator_kit.address):
            assert send_until_received(coordinator, site).sender == "north"
        with pytest.raises(UserError, match="Cannot listen on"):
            CoordinatorTransport(coordinator_kit)
        coordinator.close()
        with contextlib.closing(CoordinatorTransport(coordinator_kit)) as restarted:
            assert send_until_received(restarted, site).sender == "north"
            restarted.send("north", bytes(20_000_000))
            assert len(site.receive(20)) == 20_000_000


def test_coordinator_rejects_a_client_without_a_provisioned_key(kits, tmp_path):
    coordinator_kit = Kit.load(kits / "coordinator", True)
    stranger = write_kits(tmp_path / "other", coordinator=coordinator_kit.format_address()) / "east"
    shutil.copy(kits / "east/certificates/coordinator.crt", stranger / "certificates")
    with connect(coordinator_kit, Kit.load(stranger, False)) as (coordinator, site):
        assert send_until_received(coordinator, site, timeout_seconds=2) is None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        with context.wrap_socket(socket.create_connection(coordinator_kit.address, 5)) as anonymous:
            assert anonymous.version() == "TLSv1.3"
            # An accepted client would get HTTP/2's settings.
            with contextlib.suppress(ssl.SSLError, ConnectionError):
                assert anonymous.recv(1) == b""


def test_site_cannot_pose_as_another_site(kits):
    north = Kit.load(kits / "north", False)
    _, certificate = credentials._create_handshake_identity(dataclasses.replace(north, name="east"))
    assert credentials.identify_site(Kit.load(kits / "coordinator", True), certificate) is None


def test_site_does_not_trust_another_coordinator(kits, tmp_path, caplog):
    site_kit = Kit.load(kits / "east", False)
    other = write_kits(tmp_path / "other", coordinator=site_kit.format_address()) / "coordinator"
    shutil.copy(kits / "east/certificates/east.crt", other / "certificates")
    with connect(Kit.load(other, True), site_kit) as (coordinator, site):
        assert send_until_received(coordinator, site, timeout_seconds=3) is None
    assert "not of one consortium" in caplog.text


class ProxyHandler(socketserver.StreamRequestHandler):
    def handle(self):
        request_line = self.rfile.readline().decode()
        self.server.request_lines.append(request_line.split()[:2])
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(self.server.upstream_address) as upstream, contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {self.connection: upstream, upstream: self.connection}
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    if not (chunk := source.recv(65536)):
                        return
                    peers[source].sendall(chunk)


def test_site_dials_through_the_proxy_of_its_kit_and_no_other(kits, monkeypatch):
    coordinator_kit = Kit.load(kits / "coordinator", True)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        proxy.daemon_threads = True
        proxy.request_lines = []
        proxy.upstream_address = coordinator_kit.address
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        for name in ("grpc_proxy", "https_proxy"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("no_grpc_proxy", "")
        with connect(coordinator_kit, Kit.load(kits / "east", False)) as (coordinator, site):
            assert send_until_received(coordinator, site)
        assert proxy.request_lines == []

        for name in ("grpc_proxy", "https_proxy"):
            monkeypatch.delenv(name)
        edit_kit(kits / "east", proxy=url)
        with connect(coordinator_kit, Kit.load(kits / "east", False)) as (coordinator, site):
            assert send_until_received(coordinator, site)
        assert proxy.request_lines == [["CONNECT", coordinator_kit.format_address()]]
        proxy.shutdown()


def test_message_over_the_limit_is_neither_encoded_nor_received(kits, monkeypatch):
    monkeypatch.setattr(messages, "MAX_MESSAGE_BYTES", 1000)
    with pytest.raises(UserError, match="exceeds the limit of 1,000"):
        Message({"text": "x" * 1000}).encode()
    monkeypatch.setitem(transport._SERVER_OPTIONS, "grpc.max_receive_message_length", 1000)
    with connect(Kit.load(kits / "coordinator", True), Kit.load(kits / "east", False)) as (coordinator, site):
        assert send_until_received(coordinator, site, bytes(1001), timeout_seconds=2) is None
        assert send_until_received(coordinator, site, bytes(1000))
