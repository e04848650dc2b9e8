"""The errors that capyflash raises on purpose. Each message is one line: cause, then cure."""


class CapyflashError(Exception):
    """Base of every error that is the input's or the machine's fault rather than a bug."""


class ModelError(CapyflashError):
    """The model is missing, damaged or of a kind that cannot run."""


class SettingsError(CapyflashError):
    """The settings conflict with each other, the model or the machine."""


class RequestError(CapyflashError):
    """One request was refused; the engine is unharmed."""

    def __init__(self, message: str, code: str = "invalid_request", param: str | None = None):
        super().__init__(message)
        self.code = code
        self.param = param


class EngineError(CapyflashError):
    """The engine has stopped and will answer nothing more."""
