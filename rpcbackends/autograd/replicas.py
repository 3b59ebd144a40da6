"""Parameters of which another worker has a copy."""

from torch.utils.weak import WeakIdKeyDictionary

# All but the first of each set of replicated parameters, so that a norm counts one.
copies = WeakIdKeyDictionary()
