"""Traffic and memory are the textbook's, on a Llama that is lowered but never run."""

import functools
import math

import llama_case
import pytest

import fntrainer as ft
from fntrainer import P
from fntrainer._jit.lowered import Lowered
from fntrainer.models import llama
from fntrainer.tools.plan.plan import plan_of
from fntrainer.transforms import microbatch, shard

pytestmark = pytest.mark.filterwarnings("error:Parts of this step are replicated")

LAYERS, BATCH, LENGTH, WIDTH, VOCABULARY, ITEM = 2, 64, 256, 1024, 50_257, 8
ACTIVATION = BATCH * LENGTH * WIDTH * ITEM
TABLE = VOCABULARY * WIDTH * ITEM
TP, DP = {"params": llama.tensor_parallel("tp")}, {"batch": P("dp")}
CASE = llama_case.Case(
    LAYERS,
    BATCH,
    LENGTH,
    vocab_size=VOCABULARY,
    hidden_size=WIDTH,
    intermediate_size=2816,
    num_attention_heads=16,
    num_key_value_heads=8,
)


@functools.cache
def abstract_step():
    state = ft.eval_shape(CASE.init, ft.random.key(0))
    jitted = CASE.jit(mesh=ft.Mesh("cpu"))
    sizes = [leaf.numel() * ITEM for leaf in ft.tree.leaves(state[0])]
    return jitted.trace(*state, CASE.batches[0]), jitted._binder, sizes


def lower(*transforms, **axes):
    traced, binder, _ = abstract_step()
    return Lowered(traced, transforms, ft.Mesh("cpu", **axes), "eager", binder)


def keep_logits_whole(monkeypatch):
    monkeypatch.setattr("fntrainer.compiler.chunk_loss.match.SMALLEST_CHUNK_BYTES", 2**62)


def weights():
    return sum(abstract_step()[2])


def sizes(lowered, kind, scope="", axes=None):
    """The bytes of each collective of this kind, but for those of one number."""
    return [
        record.bytes
        for record in lowered.collectives()
        if record.kind == kind and record.scope.startswith(scope) and record.bytes > ITEM
        if axes in (None, record.axes)
    ]


def kinds(lowered):
    return {record.kind for record in lowered.collectives() if record.bytes > ITEM}


@pytest.mark.parametrize("microbatches", [1, 4])
def test_data_parallelism_reduces_each_gradient_once(microbatches):
    lowered = lower(shard(DP), microbatch(microbatches), dp=4)
    assert kinds(lowered) == {"all_reduce"}
    assert sorted(sizes(lowered, "all_reduce")) == sorted(abstract_step()[2])


def test_zero1_scatters_each_gradient_and_gathers_each_parameter_once():
    lowered = lower(shard(DP, fsdp={"opt_state": "dp"}), microbatch(4), dp=4)
    assert kinds(lowered) == {"reduce_scatter", "all_gather"}
    assert sum(sizes(lowered, "reduce_scatter")) == sum(sizes(lowered, "all_gather")) == weights()


@pytest.mark.parametrize("microbatches", [1, 2])
def test_fsdp_gathers_twice_and_scatters_once_for_each_use(microbatches):
    lowered = lower(shard(DP, fsdp="dp"), microbatch(microbatches), dp=8)
    used = (weights() + TABLE) * microbatches  # The tied table has two uses.
    assert kinds(lowered) == {"reduce_scatter", "all_gather"}
    assert used <= sum(sizes(lowered, "all_gather")) <= 2 * used
    assert weights() <= sum(sizes(lowered, "reduce_scatter")) <= used


def test_hsdp_crosses_between_copies_once_a_step_with_shards_only():
    split = shard({"batch": P(("copies", "dp"))}, fsdp="dp")
    records = lower(split, microbatch(2), copies=2, dp=4).collectives()
    crossing = [x.bytes for x in records if "copies" in x.axes and x.bytes > ITEM]
    assert sum(crossing) == weights() // 4


def test_tensor_parallelism_moves_four_activations_a_layer_and_never_the_logits(monkeypatch):
    chunked = lower(shard(TP), tp=4)
    keep_logits_whole(monkeypatch)
    lowered = lower(shard(TP), tp=4)
    assert sum(sizes(chunked, "all_reduce")) == sum(sizes(lowered, "all_reduce"))
    assert kinds(lowered) == {"all_reduce"}
    for layer in range(LAYERS):
        assert sizes(lowered, "all_reduce", f"layers.{layer}") == [ACTIVATION] * 4
    assert set(sizes(lowered, "all_reduce", "loss")) == {BATCH * LENGTH * ITEM}
    outside_layers = sum(sizes(lowered, "all_reduce")) / ACTIVATION - 4 * LAYERS
    assert math.floor(outside_layers) == 2  # The embedding, and the head's input gradient.


def test_sequence_parallelism_splits_each_reduction_in_two():
    lowered = lower(shard(TP, tags={"*residual": P(None, "tp")}), tp=4)
    for kind in ("all_gather", "reduce_scatter"):
        assert sizes(lowered, kind, "layers.1") == [ACTIVATION] * 4
    assert sizes(lowered, "all_reduce", "layers.1") == [WIDTH * ITEM] * 2  # The norms' gradients.
    assert max(record.bytes for record in lowered.collectives()) == ACTIVATION


def test_context_parallelism_trades_a_ranks_part_of_each_operand_and_gradient():
    lowered = lower(shard({"batch": P(None, "cp")}), cp=4)
    found = sorted(sizes(lowered, "all_to_all", "layers.1"))
    assert found == [ACTIVATION // 8] * 4 + [ACTIVATION // 4] * 4
    assert not sizes(lowered, "all_gather", "layers.1")


def test_gathered_keys_and_values_are_gathered_again_in_backward():
    lowered = lower(shard({"batch": P(None, "cp")}, context="gather"), cp=4)
    assert sizes(lowered, "all_gather", "layers.1") == [ACTIVATION // 2] * 4
    assert sizes(lowered, "reduce_scatter", "layers.1") == [ACTIVATION // 2] * 2


@pytest.mark.parametrize(
    ("split", "axes"),
    [
        (shard({"batch": P(("dp", "tp"))}), []),
        (shard(DP | TP), [{"tp"}]),
        (shard(DP | TP, fsdp="dp"), [{"dp", "tp"}]),
    ],
)
@pytest.mark.usual("split0-axes0", "split2-axes2")
def test_the_gradient_norm_takes_one_small_collective(split, axes):
    records = [x for x in lower(split, dp=2, tp=2).collectives() if x.phase == "update"]
    assert [set(record.axes) for record in records] == axes
    assert all(record.bytes == ITEM for record in records)


def test_the_program_does_not_grow_with_the_number_of_ranks(monkeypatch):
    keep_logits_whole(monkeypatch)  # Fewer ranks have more rows each, and so more chunks.

    def size(**axes):
        (stage,) = lower(shard(DP | TP, fsdp="dp"), **axes)._program.stages
        nodes = sum(len(call.region.graph.nodes) for call in stage.calls())
        return len(stage.instructions), nodes

    assert size(dp=2, tp=2) == size(dp=32, tp=4)


def test_under_fsdp_a_rank_holds_its_share_of_the_state_and_the_layers_in_use():
    ranks = BATCH  # One example each, so that activations are small beside the weights.
    plain, split = (
        lower(shard(DP, fsdp=axis), dp=ranks).memory_analysis() for axis in (None, "dp")
    )
    assert plain.argument_bytes == pytest.approx(3 * weights(), rel=1e-4)
    assert split.argument_bytes == pytest.approx(3 * weights() / ranks, rel=1e-3)
    activations = plain.peak_bytes - plain.argument_bytes - weights()
    assert split.peak_bytes - split.argument_bytes < 2 * TABLE + activations


def test_microbatches_shrink_activations_about_as_many_times():
    def activations(count):
        return plan_of(lower(microbatch(count)), "H100").ranks[0].memory["activations"]

    assert activations(1) / activations(4) == pytest.approx(4, rel=0.2)


def test_fsdp_over_two_axes_moves_each_weight_once_whichever_dimension_it_splits():
    specs = TP | {"batch": P(("dp", "ep"))}
    moved = lower(shard(specs, fsdp=("dp", "ep")), dp=2, ep=2, tp=2).collectives()
    axes = {each.axes for each in moved if each.kind in ("all_gather", "reduce_scatter")}
    assert axes - {("tp",)} == {("dp", "ep")}
