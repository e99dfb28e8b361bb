"""The connection between the coordinator and each site: one bidirectional gRPC stream over mutual TLS.

Sites only dial out. A message is lost if its connection is, and the protocol then repeats the request.
"""

import concurrent.futures
import contextlib
import itertools
import logging
import queue
import threading
from collections.abc import Iterator
from typing import NamedTuple

import grpc

from tff_ad.errors import UserError
from tff_ad.sites.credentials import create_channel_credentials, create_server_credentials, identify_site
from tff_ad.sites.kits import COORDINATOR, Kit
from tff_ad.sites.messages import MAX_MESSAGE_BYTES

_SERVICE = "tff_ad.Consortium"
_METHOD = "Exchange"
_REDIAL_SECONDS = 1
_SHUTDOWN_GRACE_SECONDS = 1
_COMMON_OPTIONS = {
    "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.keepalive_time_ms": 5_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    # The initial flow-control window. With the default of 64 kB, a model takes many round trips.
    "grpc.http2.lookahead_bytes": 16 << 20,
}
_SERVER_OPTIONS = {"grpc.so_reuseport": 0, "grpc.http2.min_ping_interval_without_data_ms": 1_000}
_CHANNEL_OPTIONS = {
    # The coordinator is identified by its key, under whatever host name a site reaches it.
    "grpc.ssl_target_name_override": COORDINATOR,
    "grpc.initial_reconnect_backoff_ms": 1000 * _REDIAL_SECONDS,
    "grpc.max_reconnect_backoff_ms": 1000 * _REDIAL_SECONDS,
    "grpc.service_config_disable_resolution": 1,
    "grpc.use_local_subchannel_pool": 1,
}
_logger = logging.getLogger(__name__)
# None ends the stream.
_Outbox = queue.SimpleQueue[bytes | None]


class Received(NamedTuple):
    """A `payload` from the authenticated site `sender`. `connection_id` changes each time that the site connects."""

    sender: str
    connection_id: int
    payload: bytes


class CoordinatorTransport:
    """Listens on the address of the coordinator's `kit`."""

    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._inbox: queue.SimpleQueue[Received] = queue.SimpleQueue()
        self._outboxes: dict[str, _Outbox] = {}
        self._connection_ids = itertools.count()
        self._lock = threading.Lock()
        methods = {_METHOD: grpc.stream_stream_rpc_method_handler(self._serve_stream)}
        self._server = grpc.server(
            concurrent.futures.ThreadPoolExecutor(2 * len(kit.list_provisioned_sites())),
            handlers=[grpc.method_handlers_generic_handler(_SERVICE, methods)],
            options=list((_COMMON_OPTIONS | _SERVER_OPTIONS).items()),
        )
        try:
            self._server.add_secure_port(kit.format_address(), create_server_credentials(kit))
        except RuntimeError:
            raise UserError(
                f"Cannot listen on {kit.format_address()}, the address in the kit: it is in use, or is not an "
                "address of this machine."
            ) from None
        self._server.start()

    def send(self, site: str, payload: bytes) -> None:
        if site in self._outboxes:
            self._outboxes[site].put(payload)

    def receive(self, timeout_seconds: float) -> Received | None:
        with contextlib.suppress(queue.Empty):
            return self._inbox.get(timeout=timeout_seconds)
        return None

    def close(self) -> None:
        with self._lock:
            for outbox in self._outboxes.values():
                outbox.put(None)
        self._server.stop(_SHUTDOWN_GRACE_SECONDS).wait()

    def _serve_stream(self, payloads: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        site = identify_site(self._kit, context.auth_context()["x509_pem_cert"][0])
        if site is None:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "The certificate is not that of a provisioned site.")
            return
        outbox = _Outbox()
        with self._lock:
            if site in self._outboxes:
                self._outboxes[site].put(None)
            self._outboxes[site] = outbox
            connection_id = next(self._connection_ids)

        def read_stream() -> None:
            with contextlib.suppress(grpc.RpcError):
                for payload in payloads:
                    self._inbox.put(Received(site, connection_id, payload))
            outbox.put(None)

        threading.Thread(target=read_stream, daemon=True).start()
        yield from iter(outbox.get, None)


class SiteTransport:
    """Dials the coordinator of a site's `kit`, again whenever the connection is lost, and listens on nothing."""

    def __init__(self, kit: Kit) -> None:
        self._address = kit.format_address()
        # Only the kit can name a proxy. The environment's is usually meant for other traffic.
        proxy = {"grpc.http_proxy": kit.proxy} if kit.proxy else {"grpc.enable_http_proxy": 0}
        options = list({**_COMMON_OPTIONS, **_CHANNEL_OPTIONS, **proxy}.items())
        self._channel = grpc.secure_channel(f"dns:///{self._address}", create_channel_credentials(kit), options)
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outbox = _Outbox()
        self._closed = threading.Event()
        self._logged_causes: set[str] = set()
        threading.Thread(target=self._dial_until_closed, daemon=True).start()

    def send(self, payload: bytes) -> None:
        self._outbox.put(payload)

    def receive(self, timeout_seconds: float) -> bytes | None:
        with contextlib.suppress(queue.Empty):
            return self._inbox.get(timeout=timeout_seconds)
        return None

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def _dial_until_closed(self) -> None:
        exchange = self._channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
        while not self._closed.is_set():
            outbox = self._outbox
            try:
                for payload in exchange(iter(outbox.get, None)):
                    self._inbox.put(payload)
            except grpc.RpcError as error:
                self._log_failure(error.details() or "")
            except ValueError:  # The channel was closed meanwhile.
                return
            self._outbox = _Outbox()
            outbox.put(None)
            self._closed.wait(_REDIAL_SECONDS)

    def _log_failure(self, details: str) -> None:
        """Logs once each cause that waiting will not remove. An absent coordinator is normal."""
        causes = {
            "certificate": "the certificates are not of one consortium, or expired",
            "resolv": "the host name cannot be resolved",
            "proxy": "the proxy refused the connection",
        }
        for keyword, cause in causes.items():
            if keyword in details.lower() and cause not in self._logged_causes:
                self._logged_causes.add(cause)
                _logger.warning("No connection with %s: %s (%s).", self._address, cause, ascii(details[-200:]))
