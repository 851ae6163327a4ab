"""`audit`: every FFN of a port against upstream's."""
