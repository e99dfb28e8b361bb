"""The coordinator's side of the protocol: one request to all the sites, and a reply from each.

If a site restarts, all begin a new session and the interrupted step is repeated. It is never done with fewer sites.
"""

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import tree

from tff_ad.errors import TrainingError, UserError, listed
from tff_ad.sites.approvals import WAITING_STATUSES
from tff_ad.sites.kits import Kit
from tff_ad.sites.messages import VERSION, Message, printable
from tff_ad.sites.planning import plan_releases
from tff_ad.sites.procedures import ARRAYS, Procedure
from tff_ad.sites.refusals import Reason
from tff_ad.sites.secure_aggregation import add_masked
from tff_ad.sites.transport import CoordinatorTransport

Replies = dict[str, Message]
_Result = TypeVar("_Result")
_POLL_SECONDS = 0.5
_SECONDS_UNTIL_ABSENT = 3
_SECONDS_BETWEEN_LINES = 30
_WORKING = "working"
_logger = logging.getLogger(__name__)


class RoundsSpentError(UserError):
    """A site has paid for all rounds of a private run, some of which were lost to an interruption."""


class _SessionLostError(Exception):
    """A site no longer knows the session."""


class Consortium:
    """Listens for the sites of `kit`. Use it in a `with` block.

    Args:
      kit: The coordinator's.
      terms: The request that opens a session.
      timeout_seconds: The longest wait for the replies to one request. None waits for ever.

    Attributes:
      terms: May be replaced for later sessions.
      byte_count: Of all requests and replies so far.
    """

    def __init__(self, kit: Kit, terms: Message, timeout_seconds: float | None = None) -> None:
        self.sites = kit.sites
        self.terms = terms
        self.byte_count = 0
        self._timeout_seconds = timeout_seconds
        self._transport = CoordinatorTransport(kit)
        self._session = ""
        self._request_count = 0
        self._acceptances: Replies = {}
        self._plan: dict[str, Any] = {}
        self._sent_weights: Any = None
        self._connection_ids: dict[str, int] = {}
        self._last_heard: dict[str, float] = {}
        self._statuses: dict[str, str] = {}
        self._removed_sites: set[str] = set()

    def open(self) -> Replies:
        """Waits for all sites, and returns what each says when it accepts the terms."""
        return self._retry(lambda: self._acceptances, needs_plan=False)

    def get_plan(self) -> dict[str, Any]:
        """Returns the result of `plan_releases`."""
        return self._retry(lambda: self._plan)

    def ask(self, verb: str, request: Message, weights: Any = None) -> Replies:
        """Returns each site's reply. The sites keep the model's `weights` until they get others."""
        return self._retry(lambda: self._exchange(verb, request, weights))

    def call(self, procedure: Procedure, *arguments: Any, weights: Any = None) -> dict[str, Any]:
        """Has the sites run `procedure` with `arguments` on the model's `weights`, and returns its result."""
        return self._retry(lambda: self._call_once(procedure, arguments, weights))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    def _retry(self, step: Callable[[], _Result], needs_plan: bool = True) -> _Result:
        while True:
            with contextlib.suppress(_SessionLostError):
                if not self._session:
                    self._shake_hands()
                if needs_plan and not self._plan:
                    self._plan = self._call_once(plan_releases, (), None)
                return step()

    def _shake_hands(self) -> None:
        self._session = secrets.token_hex(16)
        self._request_count = 0
        self._plan = {}
        self._sent_weights = None
        replies = self._exchange("open", self.terms)
        replies = self._exchange("agree", Message({"offers": _collect(replies, "offer")}))
        self._acceptances = self._exchange("start", Message({"envelopes": _collect(replies, "envelopes")}))

    def _call_once(self, procedure: Procedure, arguments: Sequence[Any], weights: Any) -> dict[str, Any]:
        replies = self._exchange("call", Message({"procedure": procedure.__name__, "arguments": arguments}), weights)
        while not all("result" in reply.header for reply in replies.values()):
            replies = self._exchange("total", Message({}, {"total": [add_replies(replies)]}))
        # Floats may differ in their last digits between the sites' processors.
        outlines = {
            site: tree.map_structure(lambda leaf: 0.0 if isinstance(leaf, float) else leaf, reply.header["result"])
            for site, reply in replies.items()
        }
        _validate_agreement(outlines)
        reply = replies[self.sites[0]]
        return {**reply.header["result"], **({ARRAYS: reply.parts[ARRAYS]} if reply.parts.get(ARRAYS) else {})}

    def _exchange(self, verb: str, request: Message, weights: Any = None) -> Replies:
        parts = dict(request.parts)
        if weights is not None and weights is not self._sent_weights:
            parts["weights"] = list(weights)
            self._sent_weights = weights
        self._request_count += 1
        stamp = {"session": self._session, "number": self._request_count}
        payload = Message({**request.header, **stamp, "verb": verb}, parts).encode()
        sent_on: dict[str, int] = {}
        replies: Replies = {}
        start = logged_at = time.monotonic()
        logged_line = ""
        while waiting := [site for site in self.sites if site not in replies]:
            for site in waiting:
                # What was sent on an earlier connection may be lost. A site answers a repeated request from memory.
                if sent_on.get(site) != self._connection_ids.get(site):
                    sent_on[site] = self._connection_ids[site]
                    self._transport.send(site, payload)
            if received := self._receive():
                site, reply, size = received
                if all(reply.header.get(name) == value for name, value in stamp.items()):
                    self._raise_if_refused(site, reply)
                    replies[site] = reply
                    self.byte_count += len(payload) + size
                    continue
            statuses = {site: self._get_status(site) for site in waiting}
            line = ", ".join(f"{site} ({status})" for site, status in statuses.items())
            now = time.monotonic()
            if self._timeout_seconds and now - start > self._timeout_seconds:
                raise TrainingError(
                    f"No reply within --timeout={self._timeout_seconds:g} seconds from {line}. "
                    "The same command resumes."
                )
            is_news = line != logged_line and set(statuses.values()) != {_WORKING}
            if now - logged_at > (_SECONDS_UNTIL_ABSENT if is_news else _SECONDS_BETWEEN_LINES):
                _logger.info("Waiting for %s.", line)
                logged_line = line
                logged_at = now
        return {site: replies[site] for site in self.sites}

    def _receive(self) -> tuple[str, Message, int] | None:
        """Returns the next message with its site and size. Heartbeats show which connection a site is on."""
        received = self._transport.receive(_POLL_SECONDS)
        if not received:
            return None
        site = received.sender
        if site not in self.sites:
            if site not in self._removed_sites:
                self._removed_sites.add(site)
                _logger.warning("%s has connected, and is turned away since kit.toml does not list it.", site)
            self._transport.send(site, Message({"verb": "removed"}).encode())
            return None
        message = Message.decode(received.payload)
        if not message:
            raise _create_malformed_error(site)
        version = message.header.get("version")
        if version != VERSION:
            self._transport.send(site, Message({"verb": "version"}).encode())
            raise UserError(f"{site} runs tff-ad {printable(version)}, and the coordinator {VERSION}. They must agree.")
        self._connection_ids[site] = max(received.connection_id, self._connection_ids.get(site, 0))
        self._last_heard[site] = time.monotonic()
        self._statuses[site] = WAITING_STATUSES.get(str(message.header.get("pending_approval")), _WORKING)
        return site, message, len(received.payload)

    def _get_status(self, site: str) -> str:
        is_connected = time.monotonic() - self._last_heard.get(site, -math.inf) < _SECONDS_UNTIL_ABSENT
        return self._statuses[site] if is_connected else "not connected"

    def _raise_if_refused(self, site: str, reply: Message) -> None:
        if "refusal" not in reply.header:
            return
        self._session = ""
        with wrap_reply_errors(site):
            reason = Reason[reply.header["refusal"]]
        if reason is Reason.RESTARTED:
            raise _SessionLostError
        error_types = {Reason.NOT_FINITE: TrainingError, Reason.FAILED: TrainingError}
        error_type = RoundsSpentError if reason is Reason.ROUNDS_SPENT else error_types.get(reason, UserError)
        raise error_type(f"{site} {reason.value}. Its own terminal says more.")


def add_replies(replies: Replies) -> np.ndarray:
    """Returns the sum of the words in the masked `replies`."""
    arrays = {}
    for site, reply in replies.items():
        with wrap_reply_errors(site):
            (arrays[site],) = reply.parts["masked"]
        if arrays[site].dtype != np.uint64 or arrays[site].ndim != 1 or not arrays[site].size:
            raise _create_malformed_error(site)
    _validate_agreement({site: array.size for site, array in arrays.items()})
    total = add_masked(list(arrays.values()))
    if total is None:
        raise TrainingError("The sites' masks do not cancel, so a reply was damaged. The same command resumes.")
    return total


@contextlib.contextmanager
def wrap_reply_errors(site: str) -> Iterator[None]:
    """Turns an error in reading the reply of `site` into a `TrainingError` that names it."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError):
        raise _create_malformed_error(site) from None


def get_common_value(replies: Replies, name: str) -> Any:
    """Returns the value of `name`, on which all `replies` must agree."""
    values = _collect(replies, name)
    first = next(iter(values.values()))
    if any(value != first for value in values.values()):
        raise UserError(f"The sites' {name} differ.{listed([f'{site}: {v!a:.200}' for site, v in values.items()])}")
    return first


def _collect(replies: Replies, name: str) -> dict[str, Any]:
    return {site: reply.header.get(name) for site, reply in replies.items()}


def _validate_agreement(values: Mapping[str, Any]) -> None:
    """Names the first site whose value is not the most common one."""
    candidates = list(values.values())
    expected = max(candidates, key=candidates.count)
    for site, value in values.items():
        if value != expected:
            raise _create_malformed_error(site)


def _create_malformed_error(site: str) -> TrainingError:
    return TrainingError(f"{site} sent a malformed reply. Nothing of it was used, and the same command resumes.")
