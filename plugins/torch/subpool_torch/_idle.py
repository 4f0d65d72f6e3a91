"""Giving memory back while the program has no use for it."""

import atexit
import signal
import threading
import warnings

from ._shim import Shim


class IdleRelease:
    """A thread that empties the cache of each device that has not been used for `seconds`."""

    def __init__(self, shim: Shim, seconds: float) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(shim, seconds), name="subpool", daemon=True
        )
        # The thread inherits this, and so takes none of the program's signals.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        # It must not be in CUDA when that shuts down.
        atexit.register(self.stop)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self, shim: Shim, seconds: float) -> None:
        try:
            while not self._stopped.wait(min(seconds, threading.TIMEOUT_MAX)):
                shim.call("release_if_idle")
        except RuntimeError as error:
            warnings.warn(f"{error}; idle memory is no longer released", stacklevel=1)
