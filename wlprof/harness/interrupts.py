"""One way to stop a command or a worker, whichever signal asks for it.

Inside `catching`, SIGTERM and SIGHUP raise `KeyboardInterrupt` as Ctrl-C does, so code that keeps its results or
cleans up for one does so for all. Once there are results to lose, `hold` makes a signal wait until `allow` is
called, at the start of more work, or until the end. Only a second Ctrl-C breaks through: supervisors such as
`timeout` send their signal twice.

Outside `catching`, as in a program that calls the API, signals are the program's own and nothing here has an effect.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # the last is Windows' alone, which lacks SIGHUP


@dataclass
class Interrupts:
    first: int | None = None
    """The number of the first signal that came."""
    held: bool = False

    @property
    def exit_code(self) -> int:
        """As a shell gives it for a process that the signal ended."""
        return 128 + (self.first or signal.SIGINT)

    def receive(self, number: int, frame: object) -> None:
        insistent = self.first is not None and number == signal.SIGINT
        self.first = self.first or number
        if insistent or not self.held:
            self.held = True  # what cleans up must not be cut short in turn
            raise KeyboardInterrupt


_current = Interrupts()


@contextmanager
def catching() -> Iterator[Interrupts]:
    """A signal that is ignored, as under nohup, stays so."""
    global _current
    _current = Interrupts()
    on_main_thread = threading.current_thread() is threading.main_thread()
    known = [getattr(signal, name) for name in _NAMES if hasattr(signal, name) and on_main_thread]
    numbers = [number for number in known if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, _current.receive) for number in numbers}
    try:
        yield _current
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _current = Interrupts()


def hold() -> None:
    """From now on a signal waits. Call it when something has been measured."""
    _current.held = True


def has_come() -> bool:
    """Whether a signal has come, even one that still waits."""
    return _current.first is not None


def allow() -> None:
    """From now on a signal raises `KeyboardInterrupt`. So does this call, if one has come already."""
    _current.held = False
    if _current.first is not None:
        _current.held = True
        raise KeyboardInterrupt


@contextmanager
def allowed() -> Iterator[None]:
    """For a long step that results must outlive: catch `KeyboardInterrupt` around it."""
    try:
        allow()
        yield
    finally:
        hold()
