"""How far a caller trusts a peer, and how long it waits."""

from dataclasses import dataclass
from typing import Literal

from rpcbackends._arguments import check_choice, check_positive
from rpcbackends.service.serializer import COMPRESSIONS, Compression


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What a call sends, and what it does with the answer. Times are in seconds."""

    timeout: float = 30.0
    # None means the same as `timeout`.
    backward_timeout: float | None = None
    send_gradients: bool = True
    # For the gradients that come back. "discard" does not wait for them.
    gradients: Literal["use", "clip", "discard"] = "use"
    max_gradient_norm: float = 1.0
    on_failure: Literal["raise", "zeros"] = "raise"
    # For NaN and infinity, in outputs and in gradients.
    non_finite: Literal["raise", "zero", "allow"] = "raise"
    compression: Compression = None

    def __post_init__(self) -> None:
        if self.timeout is None:
            raise ValueError("a call to a stranger needs a timeout")
        check_positive(
            timeout=self.timeout,
            backward_timeout=self.backward_timeout,
            max_gradient_norm=self.max_gradient_norm,
        )
        check_choice("gradients", self.gradients, ("use", "clip", "discard"))
        check_choice("on_failure", self.on_failure, ("raise", "zeros"))
        check_choice("non_finite", self.non_finite, ("raise", "zero", "allow"))
        check_choice("compression", self.compression, COMPRESSIONS)
        if self.gradients == "clip" and self.non_finite == "allow":
            raise ValueError('gradients="clip" cannot bound NaN: do not "allow" it')
