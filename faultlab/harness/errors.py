"""The ways in which a launch can end with nothing to judge."""


class HarnessError(RuntimeError):
    """faultlab itself broke."""


class CannotStart(Exception):
    """The scenario's own programs could not be started."""


class Interrupted(BaseException):
    """Another thread has asked for the run to stop."""


class NeedsWiderCopy(Exception):
    """The job wrote outside its private copy. The run is repeated with a copy that includes that folder."""


class StartOver(Exception):
    """A preloaded module differed from a real import. The run is repeated without preloading that module."""
