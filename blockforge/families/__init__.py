"""From the config of a released model to the specs of its FFNs: a table, and its reader."""
