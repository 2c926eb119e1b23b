"""The ways in which a launch can end with nothing to judge."""


class HarnessError(RuntimeError):
    """faultlab itself broke."""


class CannotStart(Exception):
    """The scenario's own programs could not be started."""


class Interrupted(BaseException):
    """Another thread has asked for the run to stop."""


class NeedsWiderCopy(Exception):
    """The job wrote to a folder of which the next private copy will hold a copy. The run is made again."""


class StartOver(Exception):
    """A preloaded module was not what a real import would have given. The run is made again without it."""
