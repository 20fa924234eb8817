"""`swarm compress` from its flags to a served model: runs, adapters, resuming, a full disk and memory."""

import errno
import gc
import json
import shutil
import signal
import weakref
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from swarm.cli.compress import compress as run_command
from swarm.client.generation.lora_loader import read_adapter
from swarm.compress import destination
from swarm.compress.block_runner import BlockRunner
from swarm.compress.hessian import Hessian
from swarm.compress.options import CompressOptions
from swarm.errors import BadCall, InputError, SwarmError
from swarm.model.kernels import cpu
from swarm.model.layers.frozen_linear import PanelLinear
from swarm.model.meta_model import parse_config
from swarm.model.serving.span import SpanModel
from swarm.model.weights import Pretrained
from swarm.storage.checkpoint_as_model import open_model
from swarm.storage.model_config import served_config
from swarm.storage.model_files import ModelFiles
from tests.models.parity import assert_serves_through_a_kill, exported, run_settings
from tests.models.test_quantized import held_bytes
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer
from tests.support.cli import forked
from tests.support.compression import (
    SEQ_LEN,
    compress,
    contents,
    open_with_transformers,
    perplexity,
    random_rows,
    save_model,
    write_rows,
    write_text_rows,
)
from tests.support.serving_swarm import Serving, adapted, assert_close, lora
from tests.support.training_swarm import train

OPTIONS = {"quantize": "int4", "sparsity": "0.5", "drop_blocks": 1}
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # The fastest CPU kernels take these.
# It is `swarm`, but is killed once it has written its second block, and before it records that.
KILLED = """
import os, signal
from swarm.cli.main import main
from swarm.compress.destination import Destination

write_weights = Destination.write_weights

def write_and_die(self, file, tensors):
    write_weights(self, file, tensors)
    if "0001" in file:
        os.kill(os.getpid(), signal.SIGKILL)

Destination.write_weights = write_and_die
main()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    name = save_model(tmp_path_factory.mktemp("text-model"), vocab_size=VOCABULARY, **WIDE)
    byte_tokenizer().save_pretrained(name)
    return name


@pytest.mark.slow
def test_the_command_resumes_after_a_kill_with_the_same_files(tmp_path, text_model):
    flags = (
        "--data",
        write_text_rows(tmp_path / "rows.jsonl", 100),
        "--samples",
        8,
        "--quantize",
        "int4",
        "--width",
        0.5,
    )
    whole = forked("compress", text_model, tmp_path / "whole", *flags, "--drop-blocks", 1)
    assert whole.returncode == 0, whole.stderr
    assert "compressing: block 3 of 3" in whole.stdout and "perplexity" in whole.stdout and "4.62 bits" in whole.stdout
    (tmp_path / "killed.py").write_text(KILLED)
    arguments = "compress", text_model, tmp_path / "out", *flags, "--drop-blocks", 1, "--json"
    assert forked(*arguments, script=tmp_path / "killed.py").returncode == -signal.SIGKILL
    assert not (tmp_path / "out" / "config.json").exists()
    events = [json.loads(line) for line in forked(*arguments).stdout.splitlines()]
    assert next(event for event in events if event["event"] == "start")["tasks_done"] == 5
    assert [event["phase"] for event in events if event["event"] == "progress"] == ["compress"] * 2 + ["verify"] * 3
    assert events[-1]["event"] == "done" and all("time" in event for event in events)
    files, expected = contents(tmp_path / "out"), contents(tmp_path / "whole")
    del files[destination.RECORD], expected[destination.RECORD]  # It has the date.
    assert files == expected and "tokenizer.json" in files


@pytest.mark.slow
def test_the_result_is_served_as_transformers_runs_it(tmp_path):
    compress(save_model(tmp_path / "model", "qwen2", **WIDE), tmp_path / "out", quantize="int4")
    twin = open_with_transformers(tmp_path / "model")
    quantized = open_with_transformers(tmp_path / "out")
    quantized(random_rows(1, 0))  # It widens its weights at the first pass.
    assert not twin.load_state_dict(quantized.state_dict(), strict=False).missing_keys
    twin.save_pretrained(tmp_path / "twin")
    assert_serves_through_a_kill(tmp_path, str(tmp_path / "out"), str(tmp_path / "twin"))


@pytest.mark.parametrize(("quantize", "share"), [("int4", 0.18), ("int8", 0.29)])
def test_a_span_holds_the_result_narrow_in_the_fastest_kernels(tmp_path, quantize, share):
    compress(save_model(tmp_path / "model", "qwen2", num_hidden_layers=1, **WIDE), tmp_path / "out", quantize=quantize)
    files = ModelFiles(str(tmp_path / "out"))
    device = torch.device("cpu")
    span = SpanModel(parse_config(served_config(files)), device, "fp32")
    weights = Pretrained(span.meta_model, files)
    part = span.meta_model.parts["block-0000"]
    empty = held_bytes(span)
    span.hold(0, weights.narrow_tensors(part))
    assert held_bytes(span) - empty < share * 4 * part.size
    assert held_bytes(span) - empty == pytest.approx(span.block_bytes(0), rel=0.1)
    matrix = span.fused_blocks[0].qkv
    assert isinstance(matrix, PanelLinear) == cpu.serves(device, torch.float32)
    dense = {name.removeprefix("model.layers.0.self_attn."): tensor for name, tensor in weights.tensors(part)}
    weight, bias = (torch.cat([dense[f"{layer}_proj.{kind}"] for layer in "qkv"]) for kind in ("weight", "bias"))
    x = torch.randn(3, 64)
    assert_close(matrix.times(x), x @ weight.T + bias, 1e-5)


def test_a_full_disk_at_any_write_leaves_no_model_and_loses_no_work(tmp_path, model, monkeypatch):
    """Each kind of write fails once: that of hidden states, of weights, of the record and of the last files."""
    compress(model, tmp_path / "whole", **OPTIONS)
    data = {"data": [str(tmp_path / "calibration.jsonl")], "eval_data": [str(tmp_path / "held-out.jsonl")]}
    options = CompressOptions(**data, samples=16, seq_len=SEQ_LEN, **OPTIONS)
    failed = set()
    stream = destination.Folder.stream

    def fills_once(folder, name):
        kind = name.rstrip("0123456789-"), name == "next" and (tmp_path / "out" / "generation_config.json").exists()
        if kind not in failed:
            failed.add(kind)
            raise OSError(errno.ENOSPC, "No space left on device")
        return stream(folder, name)

    monkeypatch.setattr(destination.Folder, "stream", fills_once)
    monkeypatch.setattr("swarm.cli.compress.on_stop_signals", lambda _: None)
    monkeypatch.setenv("SWARM_ONEDNN", "0")
    for _ in range(20):
        try:
            run_command(model, str(tmp_path / "out"), options, "cpu", None, as_json=True)
            break
        except SwarmError as error:
            assert "the disk is full" in str(error)
            assert not (tmp_path / "out" / "config.json").exists()
    assert {("next", False), ("next", True), ("held_out", False), ("model-block-0001.safetensors", False)} <= failed
    files, expected = contents(tmp_path / "out"), contents(tmp_path / "whole")
    del files[destination.RECORD], expected[destination.RECORD]
    assert files == expected


def test_a_disk_that_is_too_small_is_refused_at_the_start(tmp_path, model, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SwarmError, match="MiB more"):
        compress(model, tmp_path / "out", lambda event: pytest.fail("it started"), drop_blocks=1)


def stop_after(phase, block):
    def stop(event):
        if (event.get("phase"), event.get("done")) == (phase, block):
            raise KeyboardInterrupt

    return stop


def test_a_resume_needs_room_only_for_what_is_left(tmp_path, model, monkeypatch):
    """The calibration's hidden states take 256 KiB here, and those of the held-out data 16 KiB."""
    data = [write_rows(tmp_path / "rows.jsonl", random_rows(80, 0))]
    options = {"data": data, "samples": 64, "quantize": "int8"}
    with pytest.raises(KeyboardInterrupt):
        compress(model, tmp_path / "out", stop_after("compress", 4), **options)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(SwarmError, match=r"make room, or move the folder to a larger disk$"):
        compress(model, tmp_path / "out", **options)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=40_000))
    assert compress(model, tmp_path / "out", **options)[-1]["event"] == "done"


@pytest.mark.parametrize(("tasks_done", "file"), [(0, "model-head.safetensors"), (0, "notes"), (1, "config.json")])
def test_an_unfinished_folder_that_has_gained_other_files_is_refused(tmp_path, model, tasks_done, file):
    def stop(event):
        if event["event"] == ("progress" if tasks_done else "start"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compress(model, tmp_path / "out", stop, **OPTIONS)
    assert json.loads((tmp_path / "out" / destination.RECORD).read_text())["tasks_done"] == tasks_done
    (tmp_path / "out" / file).write_text("mine")
    with pytest.raises(InputError, match=f"holds {file}, which"):
        compress(model, tmp_path / "out", **OPTIONS)
    assert (tmp_path / "out" / file).read_text() == "mine"


def test_a_model_that_differs_in_one_matrix_is_another_compression(tmp_path, model):
    file = Path(shutil.copytree(model, tmp_path / "model"), "model.safetensors")
    with pytest.raises(KeyboardInterrupt):
        compress(file.parent, tmp_path / "out", stop_after("survey", 1), drop_blocks=1)
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.0.self_attn.v_proj.weight"] += 0.01
    save_file(tensors, file, {"format": "pt"})
    assert ModelFiles(str(file.parent)).weights_fingerprint() == ModelFiles(model).weights_fingerprint()
    with pytest.raises(InputError, match="whose model was different"):
        compress(file.parent, tmp_path / "out", drop_blocks=1)


def test_a_hessian_that_cannot_be_inverted_is_a_clear_error(tmp_path, model, monkeypatch):
    monkeypatch.setattr(Hessian, "damp", lambda hessian, _: -hessian._sum)
    with pytest.raises(SwarmError, match="Hessian of block 0 cannot be inverted"):
        compress(model, tmp_path / "out", sparsity="0.5")
    assert not (tmp_path / "out" / "config.json").exists()


@pytest.mark.slow
def test_a_pruned_model_is_healed_and_the_runs_output_is_quantized(tmp_path, model):
    compress(model, tmp_path / "pruned", drop_blocks=1, width=0.5)
    data = {"path": str(tmp_path / "held-out.jsonl"), "seq_len": SEQ_LEN}
    settings = run_settings(tmp_path, str(tmp_path / "pruned"), data=data, stages=1)
    train(settings, workers=1)
    report = compress(settings["output"], tmp_path / "small", quantize="int8")[-1]
    healed = perplexity(open_with_transformers(exported(settings, "healed")))
    assert healed < 0.99 * perplexity(open_with_transformers(tmp_path / "pruned"))
    assert report["perplexity_before"] == pytest.approx(healed, rel=1e-4)
    assert report["perplexity_after"] == pytest.approx(perplexity(open_with_transformers(tmp_path / "small")), rel=1e-4)
    assert open_model(settings["output"], "main").weights_fingerprint()


@pytest.mark.slow
def test_a_multimodal_runs_output_is_refused(tmp_path):
    settings = run_settings(tmp_path, save_model(tmp_path / "model", "gemma3"), steps=1, stages=1)
    train(settings, workers=1)
    with pytest.raises(InputError, match="towers: compress what `swarm export` writes"):
        compress(settings["output"], tmp_path / "small", quantize="int8")


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_quantized_model_takes_only_the_adapters_that_name_it(tmp_path, family):
    original = save_model(tmp_path / "whole", family, num_hidden_layers=2, layer_types=None)
    (tmp_path / "int8").mkdir()
    with pytest.raises(InputError, match="a name of its own, such as whole-int8"):
        compress(original, tmp_path / "int8" / "whole", quantize="int8")
    compress(original, tmp_path / "small", quantize="int8")
    adapter = adapted(open_with_transformers(original), lora(target_modules=["up_proj"]))
    files = ModelFiles(str(tmp_path / "small"))

    def read(base):
        adapter.save_pretrained(tmp_path / "adapter")
        path = tmp_path / "adapter" / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))
        return read_adapter(tmp_path / "adapter", parse_config(served_config(files)), files)

    for base in (original, "someone/mirror", None):
        with pytest.raises(InputError, match="merge the adapter into its base"):
            read(base)
    for base in (str(tmp_path / "small"), "small/", "/on/another/machine/small"):
        assert read(base)[0].entries


@pytest.mark.slow
def test_the_sdk_takes_a_lora_that_was_trained_on_a_quantized_model_but_not_its_originals(tmp_path, model):
    compress(model, tmp_path / "small", quantize="int8")
    adapted(open_with_transformers(model), lora()).save_pretrained(tmp_path / "originals")
    settings = run_settings(tmp_path, str(tmp_path / "small"), lora={"r": 2}, steps=1, stages=1)
    train(settings, workers=1)
    with Serving(tmp_path / "small", tmp_path, workers=(4,)) as serving:
        remote = serving.model()
        with pytest.raises(BadCall, match="merge the adapter into its base"):
            remote.load_adapter(tmp_path / "originals")
        remote.load_adapter(exported(settings, "own"))
        remote.add_adapter(lora(), "new")
        remote.load_state_dict(remote.state_dict())
        with pytest.raises(BadCall, match="merge the adapter into its base"):
            peft.PeftModel.from_pretrained(serving.model(), tmp_path / "originals")
        wrapped = peft.get_peft_model(serving.model(), lora())
        wrapped.add_adapter("second", lora())
        peft.set_peft_model_state_dict(wrapped, peft.get_peft_model_state_dict(wrapped))
        wrapped.save_pretrained(tmp_path / "saved")
        peft.PeftModel.from_pretrained(serving.model(), tmp_path / "saved")


def test_only_one_block_is_in_memory(tmp_path, monkeypatch):
    """With the collector off, as its full collections are rare, no earlier block's weights are alive."""
    name = save_model(tmp_path / "model", "mixtral", num_local_experts=2)
    storages = []
    alive = []
    start = BlockRunner.__init__

    def watched(runner, meta_model, block, tensors, device):
        alive.append({index for index, storage in storages if storage() is not None} - {block})
        storages.extend((block, weakref.ref(tensor.untyped_storage())) for tensor in tensors.values())
        start(runner, meta_model, block, tensors, device)

    monkeypatch.setattr(BlockRunner, "__init__", watched)
    gc.disable()
    try:
        compress(name, tmp_path / "out", quantize="int4", width=0.5)
    finally:
        gc.enable()
    assert len(alive) > 12 and not any(alive)


def test_a_folder_takes_one_compression_and_one_process(tmp_path, model):
    def compete(event):
        if event["event"] == "start":
            with pytest.raises(InputError, match="another swarm compress"):
                compress(model, tmp_path / "out", drop_blocks=1)

    report = compress(model, tmp_path / "out", compete, drop_blocks=1)[-1]
    *notices, again = compress(model, tmp_path / "out", drop_blocks=1)
    assert ["so few held-out tokens" in notice["text"] for notice in notices] == [True]
    assert again | {"time": 0} == report | {"time": 0}
    for options, message in (({"drop_blocks": 2}, "--drop-blocks was"), ({"drop_blocks": 1, "samples": 3}, "data was")):
        with pytest.raises(InputError, match=message):
            compress(model, tmp_path / "out", **options)
    (tmp_path / "out" / "model-block-0001.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="has changed"):
        compress(model, tmp_path / "out", drop_blocks=1)
    with pytest.raises(InputError, match="not an earlier compression"):
        compress(model, shutil.copytree(model, tmp_path / "copy"), drop_blocks=1)


def test_a_model_that_is_quantized_or_not_finite_is_refused(tmp_path, model):
    compress(model, tmp_path / "int8", quantize="int8")
    with pytest.raises(InputError, match="quantized already"):
        compress(tmp_path / "int8", tmp_path / "out", drop_blocks=1)
    file = Path(shutil.copytree(model, tmp_path / "broken"), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, file)
    with pytest.raises(InputError, match="not finite"):
        compress(file.parent, tmp_path / "out", quantize="int8")
    with pytest.raises((OSError, ValueError)):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_a_much_worse_model_is_warned_of_if_pruned_and_refused_if_only_quantized(tmp_path, model, monkeypatch):
    log_probs = BlockRunner.log_probs
    penalties = iter([0, 3, 0, 3])  # Each run scores one batch before, and one after.
    monkeypatch.setattr(BlockRunner, "log_probs", lambda *args: log_probs(*args) - next(penalties))
    assert any("more than doubled" in event.get("text", "") for event in compress(model, tmp_path / "a", drop_blocks=1))
    with pytest.raises(SwarmError, match="over 10 times"):
        compress(model, tmp_path / "b", quantize="int8")
    assert not (tmp_path / "b" / "config.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to do"),
        ({"quantize": "int3"}, "int4 or int8"),
        ({"sparsity": "1"}, "--sparsity"),
        ({"sparsity": "3:4"}, "--sparsity"),
        ({"sparsity": "nan"}, "--sparsity"),
        ({"width": 1.5}, "--width"),
        ({"width": 0.5, "group_size": 32}, "needs --quantize"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        CompressOptions(["rows.jsonl"], **options)
