"""Parameters of which another worker has a copy."""

from torch.utils.weak import WeakIdKeyDictionary

# Of each set with equal gradients, all but the first, so that a norm counts just one.
copies = WeakIdKeyDictionary()
# Those whose copy has taken their place in a model, with the name of their submodule.
replaced = WeakIdKeyDictionary()
