"""Names that networks pickled whole by the first release refer to. Loading discards them."""


class Attention:
    """A copy of A, which `XCANetwork` builds again from ``W0`` and ``Q``."""


Dense = Factored = Streamed = Attention
