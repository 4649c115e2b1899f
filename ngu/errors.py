"""The exceptions that the command line shows without a traceback."""


class NguError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the run to stop."""

    def __init__(self, signal: int) -> None:
        super().__init__(f"stopped by signal {signal}")
        self.signal = signal
