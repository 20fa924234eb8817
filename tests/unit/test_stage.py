import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

from swarm.errors import InputError
from swarm.model.layers import grad_accum_linear
from swarm.model.meta_model import MetaModel, parse_config
from swarm.model.parity_check import check_training_parity
from swarm.model.training import head, stage
from swarm.model.weights import Pretrained
from swarm.scheduling.training.worker.interfaces import Bucket
from swarm.storage.model_files import ModelFiles
from swarm.wire import swarm_pb2 as pb
from tests.support.engines import engine_of
from tests.support.reference_trainer import load, make_settings
from tests.support.tiny_models import FAMILIES, save_tiny_model, tiny_config


def full_size(family, **changes):
    return parse_config(AutoConfig.for_model(family, **changes).to_json_string(use_diff=False))


@pytest.mark.parametrize("family", [*FAMILIES, "opt", "bloom", "falcon", "deepseek_v3", "gpt_oss", "smollm3"])
def test_full_size_configs_pass_the_parity_check(family):
    assert check_training_parity(full_size(family)).has_dropout == (family in ("gpt2", "opt"))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("t5", {}, "t5 is not a text-only decoder"),
        ("bert", {}, "bert cannot be cut"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "gemma3_text cannot be cut"),
        ("llama", {"output_router_logits": True}, "llama has none"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantized as hqq"),
    ],
)
def test_other_models_are_refused_by_name(family, changes, message):
    with pytest.raises(InputError, match=message):
        check_training_parity(full_size(family, **changes))


def test_the_parity_check_catches_a_stage_that_rescales_its_input(monkeypatch):
    monkeypatch.setattr(
        stage.PipelineStage, "_inject", lambda self, _, args, kwargs: ((self._inputs.hidden * 1.01, *args[1:]), kwargs)
    )
    with pytest.raises(InputError, match="granite cannot be cut"):
        check_training_parity(tiny_config("granite"))


@pytest.mark.parametrize("max_shard_size", ["1GB", "20KB"])
def test_a_part_reads_only_its_own_tensors(tmp_path, max_shard_size):
    folder = save_tiny_model(tmp_path, "mixtral", max_shard_size)
    files = ModelFiles(folder)
    asked = []
    read = files.read
    files.read = lambda name: asked.append(name) or read(name)
    meta_model = MetaModel(parse_config(files.read_json("config.json")))
    tensors = dict(Pretrained(meta_model, files).tensors(meta_model.parts["block-0002"]))
    expected = {name: value for name, value in load(folder).state_dict().items() if ".layers.2." in name}
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    assert all(".layers.2." in name for name in asked) and any(".experts.11.w1" in name for name in asked)


def run_microbatch(engine, add=True, microbatch=0):
    ids = torch.arange(32, dtype=torch.int32).numpy().tobytes()
    fields = {"step": 1, "microbatch": microbatch, "hops": [pb.StageOwner()] * 2, "loss_weight": 1.0}
    tokens = pb.Tokens(rows=2, ids=ids, labels=ids)
    first = engine.forward(pb.Forward(stage=0, tokens=tokens, **fields), None, keep=True)
    last = engine.last_stage(pb.Forward(stage=1, tokens=tokens, **fields), first.payload, True, add)
    engine.backward(first.saved, last.payload, add)
    return (
        first.saved,
        last,
        torch.cat([engine.parameters.contribution(Bucket(group, 0, 1)) for group in engine.parameters.groups]),
    )


@pytest.fixture
def with_dropout(tmp_path):
    return make_settings(tmp_path, "gpt2", {"resid_pdrop": 0.3, "embd_pdrop": 0.3, "attn_pdrop": 0.3})


def test_recomputing_gives_the_gradients_of_keeping(with_dropout):
    kept, _, expected = run_microbatch(engine_of(with_dropout))
    dropped, _, actual = run_microbatch(engine_of(with_dropout, activation_bytes=1 << 50))
    assert kept.output is not None and dropped.output is None
    torch.testing.assert_close(actual, expected)


def test_a_repeat_answers_the_same_and_adds_nothing(with_dropout):
    engine = engine_of(with_dropout)
    _, first, once = run_microbatch(engine)
    _, second, still_once = run_microbatch(engine, add=False)
    assert once.any() and torch.equal(still_once, once) and torch.equal(second.payload, first.payload)
    assert run_microbatch(engine, add=False, microbatch=1)[1].measure().loss != first.measure().loss


def test_logits_come_in_chunks(tmp_path, monkeypatch):
    class Logits(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if "log_softmax" in str(function):
                self.rows = max(self.rows, len(result))
            return result

    settings = make_settings(tmp_path, "gemma2")
    _, whole, expected = run_microbatch(engine_of(settings))
    monkeypatch.setitem(head.MAX_LOGITS, "cpu", 4 * 128)
    with Logits() as logits:
        _, chunked, actual = run_microbatch(engine_of(settings))
    assert logits.rows == 4 and chunked.measure().loss == pytest.approx(whole.measure().loss)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("onednn", [False, True])
def test_both_matrix_kernels_equal_autograd(monkeypatch, family, onednn):
    monkeypatch.setattr(grad_accum_linear, "_onednn_is_faster", lambda: onednn)
    monkeypatch.setitem(grad_accum_linear._SLAB, "cpu", 100)
    assert check_training_parity(tiny_config(family)).has_dropout is False


def test_an_update_in_buckets_is_bit_for_bit_the_update_of_the_whole(tmp_path):
    engine = engine_of(make_settings(tmp_path))
    whole = engine.parameters
    buckets = engine_of(make_settings(tmp_path)).parameters
    for step in (1, 2):
        update = pb.Update(progress=pb.Progress(updates=step), lr=0.01, gradient_scale=0.3)
        run_microbatch(engine)
        whole.sum_alone(0)
        for number in range(7):
            buckets.apply_bucket(Bucket(0, number, 7), update, whole.copy_sum(Bucket(0, number, 7)))
        whole.apply([0], update)
    assert torch.equal(whole.copy_state(Bucket(0, 0, 1)), buckets.copy_state(Bucket(0, 0, 1)))


def test_a_resync_makes_drifted_replicas_equal(tmp_path):
    owner, drifted = (engine_of(make_settings(tmp_path)).parameters for _ in range(2))
    bucket = Bucket(1, 0, 1)
    drifted.put_state(bucket, drifted.copy_state(bucket) * (1 + 1e-6))
    owner.add_to_sum(bucket, drifted.contribution(bucket), is_first=True)
    drifted.put_sum(bucket, owner.finish_sum(bucket, with_state=False)[0])
    assert not torch.equal(owner.copy_state(bucket), drifted.copy_state(bucket))
    drifted.put_sum(bucket, owner.finish_sum(bucket, with_state=True)[0], with_state=True)
    assert torch.equal(owner.copy_state(bucket), drifted.copy_state(bucket))


@pytest.mark.parametrize("offload", ["", "host", "disk"])
def test_gradients_are_set_aside_and_then_kept_or_dropped(tmp_path, offload):
    engine = engine_of(make_settings(tmp_path), offload=offload)
    group = engine.parameters.groups[0]
    once = run_microbatch(engine)[2][: group.size]
    for keep, times in ((False, 1), (True, 2)):
        with group.accumulating_aside(keep) as buffer:
            aside = buffer.read(group.whole)
            run_microbatch(engine)
            assert torch.equal(aside, once)
        assert torch.equal(group.accumulator, times * once)


def test_state_on_disk_waits_there_for_a_joiner(tmp_path):
    engine = engine_of(make_settings(tmp_path), offload="disk")
    bucket = Bucket(0, 0, 1)
    before = engine.parameters.copy_state(bucket).read()
    waiting = engine.parameters.copy_state(bucket)
    engine.parameters.put_state(bucket, before + 1)
    assert torch.equal(waiting.read(), before) and torch.equal(engine.parameters.copy_state(bucket).read(), before + 1)
    del waiting
    assert engine.parameters.groups[0]._spool() is None


def test_experts_give_the_same_gradients_from_narrowed_copies(tmp_path):
    settings = make_settings(tmp_path, "mixtral")
    whole, narrowed = (engine_of(settings, precision="bf16", offload=offload) for offload in ("", "host"))
    assert {p.dtype for p in narrowed.parameters.groups[0].parameters.values() if p.ndim == 3} == {torch.bfloat16}
    assert torch.equal(run_microbatch(whole)[2], run_microbatch(narrowed)[2])


def test_a_family_that_attends_in_chunks_is_not_packed():
    config = tiny_config("llama4_text", attention_chunk_size=64, intermediate_size_mlp=32)
    check_training_parity(config)
    with pytest.raises(InputError, match="cannot be packed"):
        check_training_parity(config, is_packed=True)
