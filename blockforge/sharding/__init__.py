"""Splitting a block over the processes of `mx.distributed`."""
