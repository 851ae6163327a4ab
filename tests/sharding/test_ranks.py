from types import SimpleNamespace

import mlx.core as mx
import pytest

from blockforge.sharding import ranks

# The integer types in NCCL's `ncclDataType_t`.
NCCL_INTEGERS = {mx.int8, mx.uint8, mx.int32, mx.uint32, mx.int64, mx.uint64}


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32, mx.uint8])
@pytest.mark.parametrize("shape", [(), (3, 5)])
def test_a_tensor_is_sent_in_a_type_that_nccl_has(dtype, shape, monkeypatch):
    def all_sum(array, group):
        assert array.dtype in NCCL_INTEGERS
        return array + mx.zeros_like(array)

    monkeypatch.setattr(ranks, "ranks_that_differ", lambda *_: [1])
    monkeypatch.setattr(mx.distributed, "all_sum", all_sum)
    tensor = mx.random.uniform(1, 99, shape).astype(dtype).T
    received = ranks.from_rank_zero(tensor, SimpleNamespace(rank=lambda: 0))
    assert received.dtype == dtype and mx.array_equal(received, tensor)
