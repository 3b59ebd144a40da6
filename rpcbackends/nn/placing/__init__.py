"""Tensors that live on a worker while the program that uses them stays on the driver.

| On the driver | |
|---|---|
| `tensor.py` | The subclass, which turns each operator into an instruction |
| `operators.py` | What must be known of an operator before it runs |
| `channel.py` | The instructions for one device of one worker, and their failures |
| `mirror.py` | Addresses, for libraries that read a tensor's memory |
| `hooks.py` | Moves at the edges of modules, and around an optimizer's step |
| `weights.py` | Fills a model from safetensors |

| On the worker | |
|---|---|
| `executor.py` | Runs instructions |
| `schedule.py` | Their order, when one has to wait for another worker |
| `kernels.py` | Runs an operator, which was chosen for a CPU, on the worker's device |

`instructions.py` is what the two sides share.
"""
