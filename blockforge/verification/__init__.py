"""The proof that a block matches upstream, and the search for what differs if it does not."""
