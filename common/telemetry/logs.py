"""Log lines, for people or for machines. Each names the request that it is about."""

import json
import logging
import os
import threading
from collections import deque
from datetime import UTC, datetime

from common.telemetry import scope

_STDERR = 2
_MAX_WAITING_BYTES = 1 << 20
_FLUSH_SECONDS = 1.0


class _TextFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)-7s {role:<7} %(message)s", "%Y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = scope.current().request_id
        if request_id and not record.message.startswith(f"request {request_id}"):
            record.message = f"request {request_id}: {record.message}"
        return super().formatMessage(record)


class _JsonFormatter(logging.Formatter):
    """`extra={"fields": {...}}` adds fields to a line."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        request_scope = scope.current()
        optional = {
            "request_id": request_scope.request_id,
            "trace_id": request_scope.trace_id,
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "message": record.getMessage(),
            **{name: value for name, value in optional.items() if value},
            **getattr(record, "fields", {}),
        }
        return json.dumps(line, default=str)


class _NonBlockingHandler(logging.Handler):
    """Writes on a thread of its own. If stderr's reader stalls, lines are lost, not replies."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = self._reported = self._waiting_bytes = 0
        self._waiting: deque[bytes] = deque()
        self._changed = threading.Condition()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._line(record)  # format now, while the task's request is in scope
        except Exception:
            return self.handleError(record)
        with self._changed:
            if self._waiting_bytes < _MAX_WAITING_BYTES:
                self._add(line)
            else:
                self.dropped += 1

    def flush(self) -> None:
        """logging calls this at exit, which a stalled reader must not block either."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, _FLUSH_SECONDS)

    def write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            is_written = _write(line := self._waiting[0])
            with self._changed:
                self._waiting.popleft()
                self._waiting_bytes -= len(line)
                self.dropped += not is_written
                if is_written and not self._waiting and self.dropped > self._reported:
                    self._report_dropped()
                self._changed.notify_all()

    def _report_dropped(self) -> None:
        count, self._reported = self.dropped - self._reported, self.dropped
        text = f"{count:,} log lines were dropped, since standard error did not take them"
        self._add(self._line(logging.LogRecord(__name__, logging.WARNING, "", 0, text, (), None)))

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _add(self, line: bytes) -> None:
        self._waiting.append(line)
        self._waiting_bytes += len(line)
        self._changed.notify_all()


def _write(data: bytes) -> bool:
    """Bypasses sys.stderr, whose lock a stalled thread would still hold when Python exits."""
    try:
        while data:
            data = data[os.write(_STDERR, data) :]
    except OSError:
        return False
    return True


_handler = _NonBlockingHandler()


def dropped_lines() -> int:
    return _handler.dropped


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a caller leaves just as its call's status is sent."""
    error = record.exc_info[1] if record.exc_info else None
    return type(error).__name__ != "ExecuteBatchError"


def start_logging(role: str, log_format: str) -> None:
    threading.Thread(target=_handler.write_forever, name="log", daemon=True).start()
    _handler.setFormatter(_JsonFormatter(role) if log_format == "json" else _TextFormatter(role))
    logging.basicConfig(level=logging.INFO, handlers=[_handler])
    logging.captureWarnings(True)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
    for chatty in ("httpx", "httpx2", "uvicorn"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
