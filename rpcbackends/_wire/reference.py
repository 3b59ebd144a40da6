"""What the codec knows of RRefs."""


class Reference:
    """The base of RRef: an object that the runtime, not pickle, carries."""

    __slots__ = ()
