"""`create_meter_provider`: from a destination, or from OpenTelemetry's variables, to a meter provider."""

import functools
import os
import re
from collections.abc import Callable

from wlprof.errors import Error
from wlprof.outputs.meters.provider import Exporter, ExportingProvider, logger
from wlprof.outputs.otlp.settings import METRICS, VariableError, disabled, resolve

OTLP, PROMETHEUS = "otlp:", "prometheus:"

_INTERVAL_MS = 60_000
_LONGEST_INTERVAL_MS = 86_400_000

Opener = Callable[[], Exporter]


def create_meter_provider(to: str | None = None) -> ExportingProvider | None:
    """A provider for `wlprof.record(meter_provider=...)`, which stays right in forked and spawned workers.

    `to` is an OTLP endpoint's URL; "otlp:" for the one in OTEL_EXPORTER_OTLP_*; or "prometheus:[[HOST:]PORT]"
    to be scraped, by default at OTEL_EXPORTER_PROMETHEUS_HOST and _PORT, else at 127.0.0.1:9464. With no `to`,
    OTEL_METRICS_EXPORTER chooses among the last two, and the result is None if it names neither.

    For Prometheus, call it first in the process that starts the workers and outlives them. That one listens.
    The same call in any of its descendants then adds to its totals.

    A bad `to` raises `Error`. A bad variable only gives a warning.

    A recording exports once more as it stops, and the exports then end until another uses the provider.
    """
    if to is not None and not isinstance(to, str):
        raise Error(f"expected text that says where metrics go, not {type(to).__name__}.")
    openers = []
    for destination in _read_destinations() if to is None else [to]:
        try:
            openers += _prepare(destination)
        except Error as error:
            if to is not None and not isinstance(error, VariableError):
                raise
            _warn(f"{error} No metrics will go there.")
    return ExportingProvider(openers) if openers or to is not None else None


def _read_destinations() -> list[str]:
    names = dict.fromkeys(os.environ.get("OTEL_METRICS_EXPORTER", "").lower().replace(",", " ").split())
    known = {"otlp": OTLP, "otlp_proto_http": OTLP, "otlp_proto_grpc": OTLP, "prometheus": PROMETHEUS}
    for name in sorted(names.keys() - known.keys() - {"none"}):
        _warn(f"OTEL_METRICS_EXPORTER has '{name}'. wlprof's metrics go only to otlp and prometheus.")
    return list(dict.fromkeys(known[name] for name in names if name in known))


def _prepare(to: str) -> list[Opener]:
    if not (to == OTLP or to.startswith(PROMETHEUS) or "://" in to):
        raise Error(
            f"metrics go to a URL such as http://localhost:4318, to {OTLP} for the one in "
            f"OTEL_EXPORTER_OTLP_ENDPOINT, or to {PROMETHEUS}[HOST:]PORT to be scraped."
        )
    if disabled():
        _warn("OTEL_SDK_DISABLED is true, so no metrics will be published.")
        return []
    return [_prepare_scrape(to) if to.startswith(PROMETHEUS) else _prepare_otlp(None if to == OTLP else to)]


def _prepare_otlp(endpoint: str | None) -> Opener:
    from wlprof.outputs.meters.otlp import OtlpExporter

    settings = resolve(endpoint, signal=METRICS, warn=_warn)
    interval_ms = _read_number("OTEL_METRIC_EXPORT_INTERVAL", _INTERVAL_MS, _LONGEST_INTERVAL_MS)
    temporality = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "").strip().lower()
    opener = functools.partial(
        OtlpExporter, settings, interval_ms / 1000, delta=temporality in ("delta", "lowmemory")
    )
    opener()  # it checks the proxy, and imports what the thread will need
    return opener


def _prepare_scrape(to: str) -> Opener:
    from wlprof.outputs.meters.scrape import ScrapeExporter, find_or_start_server

    given = re.fullmatch(r"(?://)?(?:(?:\[?([\w.:-]+?)\]?:)?([0-9]{1,5}))?", to.removeprefix(PROMETHEUS))
    if not given or not 0 < int(given[2] or 1) < 2**16:
        raise Error(f"write '{to}' as {PROMETHEUS}PORT or {PROMETHEUS}HOST:PORT, with a port up to 65535.")
    host = given[1] or os.environ.get("OTEL_EXPORTER_PROMETHEUS_HOST", "").strip() or "127.0.0.1"
    port = int(given[2] or _read_number("OTEL_EXPORTER_PROMETHEUS_PORT", 9464, 2**16 - 1))
    return functools.partial(ScrapeExporter, find_or_start_server(host, port))


def _read_number(name: str, default: int, most: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if re.fullmatch(r"[0-9]{1,9}", text) and 0 < int(text) <= most:
        return int(text)
    _warn(f"{name} must be a whole number from 1 to {most}, not '{text}'. Using {default}.")
    return default


def _warn(message: str) -> None:
    logger.warning("wlprof: %s", message)
