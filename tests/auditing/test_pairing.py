"""Partners are found by their weights, and must be in their places."""

import copy

import pytest
from auditing.support import (
    GATED,
    Holder,
    blocks_of,
    causes,
    layers_of,
    port_of,
    statuses,
    swap,
)

import blockforge as bf


def two_stacks():
    encoder, decoder = (blocks_of(GATED, 3, stack) for stack in ("encoder", "decoder"))
    return encoder | decoder, Holder(back=layers_of(decoder), front=layers_of(encoder))


def test_names_and_order_of_definition_do_not_matter():
    upstream, port = two_stacks()
    report = bf.audit(port, upstream)
    assert report and report.rows[4][:2] == ("decoder.1.mlp", "back.1.ff")
    layers = layers_of(upstream := blocks_of(GATED, 11))
    port = Holder(**{f"layer_{n}": layers[n] for n in sorted(range(11), key=str, reverse=True)})
    assert bf.audit(port, upstream)


def test_stacks_may_be_split_or_merged():
    upstream, _ = two_stacks()
    layers = layers_of(upstream)
    assert bf.audit(Holder(layers=layers), upstream)
    assert bf.audit(Holder(first=layers[:1], rest=layers[1:5], last=layers[5]), upstream)


def test_a_layer_left_random():
    upstream = blocks_of(GATED)
    port = port_of(upstream)
    port.blocks[1].ff.reset_parameters()
    report = bf.audit(port, upstream)
    assert statuses(report) == ["same", "missing", "same"] and not report
    assert report.rows[1].port is None and report.rows[1].error is None


def test_two_layers_exchanged():
    upstream = blocks_of(GATED, 4)
    port = port_of(upstream)
    swap(port.blocks[0], port.blocks[2])
    report = bf.audit(port, upstream)
    assert statuses(report) == ["differs", "same", "differs", "same"]
    assert report.rows[0][1::3] == ("blocks.2.ff", "loaded in the place of model.layers.2.mlp")
    assert report.rows[0].error > 0.5


@pytest.mark.parametrize("number", [0, 1])
def test_layers_exchanged_between_stacks(number):
    upstream, port = two_stacks()
    swap(port.front[number], port.back[number])
    wrong = [row.upstream for row in bf.audit(port, upstream).rows if row.status == "differs"]
    assert wrong == [f"encoder.{number}.mlp", f"decoder.{number}.mlp"]


def test_one_layer_loaded_everywhere():
    upstream = blocks_of(GATED)
    port = port_of(dict.fromkeys(range(3), upstream["model.layers.0.mlp"]))
    assert statuses(bf.audit(port, upstream)) == ["same", "missing", "missing"]


def test_equal_layers_each_need_a_partner_unless_the_port_shares_one():
    block = bf.build(GATED)
    upstream = {f"layers.{number}": copy.deepcopy(block) for number in range(3)}
    port = port_of(upstream)
    assert [row.port for row in bf.audit(port, upstream).rows] == [
        f"blocks.{number}.ff" for number in range(3)
    ]
    assert bf.audit(Holder(ff=block), upstream)
    port.blocks[2].ff.reset_parameters()
    assert statuses(bf.audit(port, upstream)) == ["same", "same", "missing"]


def test_one_tensor_of_another_layer():
    upstream = blocks_of(GATED, 2)
    port = port_of(upstream)
    swap(port.blocks[0].ff.down_proj, port.blocks[1].ff.down_proj)
    assert causes(bf.audit(port, upstream)) == ["down_proj.weight has other values"] * 2


def test_a_part_of_upstream():
    upstream, port = two_stacks()
    del port["back"]
    assert statuses(bf.audit(port, upstream)) == ["same"] * 3 + ["missing"] * 3
    for only in ("encoder", "encoder.*", ["encoder.0", "*ncoder.[12].mlp"]):
        assert statuses(bf.audit(port, upstream, only=only)) == ["same"] * 3
    with pytest.raises(bf.BlockforgeError, match=r"matches 'text'; it has encoder\.\*\.mlp, dec"):
        bf.audit(port, upstream, only=["encoder", "text"])


def test_nothing_to_check_is_no_pass():
    report = bf.audit(port_of(blocks_of(GATED)), {})
    assert not report and "no FFN in upstream" in str(report)


def test_a_residual_block_is_not_passed_on_its_ffn_alone():
    block = bf.build({"type": "residual", "ffn": GATED, "norm": {"type": "rms", "eps": 1e-5}})
    assert statuses(bf.audit(Holder(ff=block), {"ff": block})) == ["unchecked"]
    assert bf.audit(Holder(ff=block), {"ff": block.ffn})


def test_wrong_arguments():
    port = port_of(upstream := blocks_of(GATED, 1))
    for arguments, message in [
        (((port, None), upstream), r"not tuple; mlx_lm.load\(\) returns"),
        ((port, port), "upstream must be a PyTorch model.*not Holder"),
        ((port, None), "upstream must be a PyTorch model.*not NoneType"),
        ((port, upstream, 3), "run_port must be a function"),
        ((port, upstream, None, print), "only for an upstream that is a PyTorch model"),
        ((port, "./nowhere"), "no file or folder"),
    ]:
        with pytest.raises(bf.BlockforgeError, match=message):
            bf.audit(*arguments)
