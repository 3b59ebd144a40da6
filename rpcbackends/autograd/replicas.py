"""Parameters of which another worker has an equal copy, with an equal gradient."""

from torch.utils.weak import WeakIdKeyDictionary

# All but the first of each set are here, so that a norm counts the gradient once.
copies = WeakIdKeyDictionary()
