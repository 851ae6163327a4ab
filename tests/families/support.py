from blockforge.families.choosing import choose_among
from blockforge.families.layers import layers_of


def choose_layer(config, layer=None, stack=None, residual=False):
    """One layer of a family in the table."""
    return choose_among(layers_of(config, stack), layer, residual)
