"""The signals with which batch systems end a job, turned into an exit that saves its progress."""

import contextlib
import signal
import threading
from collections.abc import Iterator

STOPPED = 75  # the exit status, which conventionally means "try again"
STOPPING = (signal.SIGTERM, signal.SIGUSR1)


@contextlib.contextmanager
def exiting_on(numbers: tuple[signal.Signals, ...] = STOPPING) -> Iterator[None]:
    """The first of them raises SystemExit. Any that is handled or ignored is left alone."""
    main, raised = threading.current_thread() is threading.main_thread(), False

    def leave(number: int, _: object) -> None:
        nonlocal raised
        if not raised:
            raised = True
            raise SystemExit(STOPPED if number in STOPPING else 128 + number)

    taken = [number for number in numbers if main and signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, leave)
        yield
    finally:
        for number in taken:
            if signal.getsignal(number) is leave:
                signal.signal(number, signal.SIG_DFL)
