"""The exceptions that tgc raises."""


class Error(RuntimeError):
    """A model could not be translated, built or run. The message says why."""


class UnsupportedError(Error):
    """The model uses something that tgc has no translation for."""


class ArgumentError(Error):
    """The arguments of a call do not fit the compiled model."""
