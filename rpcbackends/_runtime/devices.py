"""Device maps: where a tensor sent to a worker arrives, and where replies return."""

from typing import Any, NamedTuple

import torch

from rpcbackends._options import RpcBackendOptions
from rpcbackends._wire.descriptions import DeviceMap


class DeviceMaps(NamedTuple):
    """By worker name."""

    forward: dict[str, DeviceMap]  # for requests
    reverse: dict[str, DeviceMap]  # for replies


def parse_device_maps(options: RpcBackendOptions) -> DeviceMaps:
    forward: dict[str, DeviceMap] = {}
    reverse: dict[str, DeviceMap] = {}
    for worker, pairs in options.device_maps.items():
        forward[worker] = {_device(a): _device(b) for a, b in pairs.items()}
        reverse[worker] = {b: a for a, b in forward[worker].items()}
        if len(reverse[worker]) != len(pairs):
            raise ValueError(
                f"the device map for {worker} must be one-to-one, so that replies "
                f"can come back: {dict(pairs)}"
            )
    return DeviceMaps(forward, reverse)


def _device(name: Any) -> torch.device:
    device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", 0)  # a tensor's device always has an index
    return device
