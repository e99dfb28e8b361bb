"""`site`: dials the coordinator, passes each request to the current session, and logs each reply before it leaves."""

import contextlib
import dataclasses
import datetime
import hashlib
import json
import logging
import threading
from pathlib import Path
from typing import Any

import filelock

from tff_ad.cohorts.description import describe_cohort
from tff_ad.errors import UserError
from tff_ad.runs.process_cache import RunCache
from tff_ad.settings import DataSettings, data_path, names_path
from tff_ad.sites.approvals import ApprovalPendingError, Approvals
from tff_ad.sites.keystore import Keystore
from tff_ad.sites.kits import Kit
from tff_ad.sites.messages import VERSION, Message, MessageTooLargeError, layout_of, printable
from tff_ad.sites.refusals import Reason, Refusal, refused_as
from tff_ad.sites.session import SiteResources, SiteSession, select_changed_flags
from tff_ad.sites.site_cohort import CohortLoader
from tff_ad.sites.transport import SiteTransport
from tff_ad.storage.run_folder import claimed

_HEARTBEAT_SECONDS = 0.5
_logger = logging.getLogger(__name__)


class Site:
    """Reads the data as `settings` say, and keeps its keys and records in `out`.

    Attributes:
      kit: As it was read when the last session opened.
      pending_approval: The category of the approval that the last request waits for, or None.
    """

    def __init__(self, kit: Path | str, settings: DataSettings, out: Path | str) -> None:
        self.kit = Kit.load(kit, of_coordinator=False)
        self.pending_approval: str | None = None
        directory = Path(out)
        command = {"kit": kit, **select_changed_flags(dataclasses.asdict(settings))}
        if names_path(settings.data):
            settings = dataclasses.replace(settings, data=str(data_path(settings.data)))
        self._log_path = directory / "sent.jsonl"
        with claimed(directory, self._log_path, "site"):
            self._log_path.touch(mode=0o600)
            keystore = Keystore(directory)
        self.resources = SiteResources(
            settings=settings,
            directory=directory,
            command=command,
            keystore=keystore,
            approvals=Approvals(directory),
            cohort_loader=CohortLoader(self.kit.name, settings),
            run_cache=RunCache(),
        )
        self._session: SiteSession | None = None
        self._last_reply = b""
        self._last_warning = ""

    def inspect(self) -> dict[str, Any]:
        """Prepares the files, and describes them."""
        return describe_cohort(self.resources.cohort_loader.load_own())

    def serve(self, stop: threading.Event | None = None) -> None:
        """Answers the coordinator until `stop` is set."""
        stop = stop or threading.Event()
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.kit.folder / ".lock").acquire(blocking=False))
            except filelock.Timeout:
                raise UserError(f"--kit={self.kit.folder} is in use by another command.") from None
            stack.enter_context(claimed(self.resources.directory, self._log_path, "site"))
            stack.enter_context(self.resources.run_cache)
            transport = stack.enter_context(contextlib.closing(SiteTransport(self.kit)))
            stack.callback(stop.set)
            threading.Thread(target=self._send_heartbeats, args=(transport, stop), daemon=True).start()
            _logger.info("%s serves the coordinator at %s. Ctrl-C stops it.", self.kit.name, self.kit.format_address())
            waiting_request = None
            while not stop.is_set():
                payload = transport.receive(timeout_seconds=1) or waiting_request
                if not payload:
                    self.kit.refuse_expired()
                    continue
                if reply := self.reply_to(payload):
                    transport.send(reply)
                waiting_request = payload if self.pending_approval else None

    def reply_to(self, payload: bytes) -> bytes | None:
        """Returns the encoded reply to the request in `payload`, or None. A repeated request gets the same bytes."""
        request = Message.decode(payload) or Message({"version": VERSION})
        header = request.header
        stamp = {name: header.get(name) for name in ("session", "number")}
        if header.get("version") != VERSION:
            self._warn_once(
                f"The coordinator runs tff-ad {printable(header.get('version'))}, and this site {VERSION}. Refused."
            )
            return self._encode_and_log(request, Message({**stamp, "refusal": Reason.VERSION.name}))
        if header.get("verb") == "removed":
            self._warn_once("The coordinator's kit.toml no longer lists this site, so it takes part in nothing.")
            return None
        session = self._session
        if session and session.name == stamp["session"] and stamp["number"] != session.request_count + 1:
            return self._last_reply if stamp["number"] == session.request_count else None

        try:
            self._last_reply = self._answer(request, payload, stamp)
        except ApprovalPendingError as pending:
            self.pending_approval = pending.category
            return None
        except Refusal as refusal:
            if refusal.reason is not Reason.RESTARTED:
                _logger.warning("Refused. %s", refusal)
            reason = refusal.reason
        except MessageTooLargeError:
            reason = Reason.TOO_LARGE
        except Exception:
            _logger.exception("A request has failed. The coordinator is told only that.")
            reason = Reason.FAILED
        else:
            self.pending_approval = None
            return self._last_reply
        # The other sites may have accepted the request, so this session's state could now differ from theirs.
        self._session = None
        self.pending_approval = None
        return self._encode_and_log(request, Message({**stamp, "refusal": reason.name}))

    def _answer(self, request: Message, payload: bytes, stamp: dict[str, Any]) -> bytes:
        if request.header.get("verb") == "open":
            # The kit is read again, so that an edit holds from the next session on.
            with refused_as(Reason.FAILED):
                self.kit = Kit.load(self.kit.folder, of_coordinator=False)
            self._session = SiteSession(self.kit, self.resources, request)
        if not self._session or self._session.name != stamp["session"]:
            raise Refusal(Reason.RESTARTED)
        reply = self._session.answer(request, payload)
        return self._encode_and_log(request, Message({**reply.header, **stamp}, reply.parts), self._session.log_entry)

    def _encode_and_log(self, request: Message, reply: Message, details: dict[str, Any] | None = None) -> bytes:
        encoded = reply.encode()
        asked = {name: request.header[name] for name in ("verb", "procedure", "arguments") if name in request.header}
        entry = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "asked": asked,
            "sent": reply.header,
            "arrays": {name: layout_of(part) for name, part in reply.parts.items()},
            "bytes": len(encoded),
            "sha256": hashlib.sha256(encoded).hexdigest(),
            **(details or {}),
        }
        with self._log_path.open("a") as stream:
            stream.write(json.dumps(entry) + "\n")
        return encoded

    def _send_heartbeats(self, transport: SiteTransport, stop: threading.Event) -> None:
        """Tells the coordinator the site's version and any pending approval, also while it trains."""
        while not stop.wait(_HEARTBEAT_SECONDS):
            transport.send(Message({"pending_approval": self.pending_approval}).encode())

    def _warn_once(self, line: str) -> None:
        if line != self._last_warning:
            _logger.warning(line)
        self._last_warning = line
