"""The exceptions that the command line shows without a traceback."""


class NguError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


class SaveFailed(NguError):
    """A checkpoint could not be written, so there is no use in saving on the way out."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the run to stop."""

    def __init__(self, signal: int) -> None:
        super().__init__(f"stopped by signal {signal}")
        self.signal = signal
