"""The one exception type that o2grad raises on purpose."""


class O2Error(RuntimeError):
    """A request that o2grad cannot answer exactly. The message gives the cause and a remedy."""
