"""The errors that a script may want to catch."""


class ShapeError(ValueError):
    """An array does not fit the layer or the loss that it reached."""


class NonFiniteError(FloatingPointError, ValueError):
    """A step met NaN or infinity. Every rank raises it, and the step changed no weight."""


class MismatchError(ValueError):
    """Ranks, or a run and its checkpoint, disagree about something that must be the same."""


class RankError(RuntimeError):
    """Another rank failed in work that this rank was waiting for."""


class LaunchError(RuntimeError):
    """The job was started in a way that cannot work."""


class FormatError(ValueError):
    """A file is damaged, or is not what it should be."""
