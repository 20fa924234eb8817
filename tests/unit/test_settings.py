import pytest

from swarm.errors import InputError
from swarm.settings import load_settings

MINIMAL = "model: m\ndata:\n  path: d.txt\nsteps: 5\noutput: out\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "run.yaml").write_bytes(text.encode())
        return load_settings(tmp_path / "run.yaml", overrides)

    return load


def test_overrides_and_numbers_that_yaml_takes_for_text(load):
    settings = load(
        MINIMAL + "optimizer: {lr: 1e-4}\nworkers: 3", "optimizer.lr=3e-5", "optimizer.clip_norm=null", "epochs=2"
    )
    assert (settings.optimizer.lr, settings.optimizer.clip_norm) == (3e-5, None)
    assert (settings.steps, settings.epochs) == (None, 2)
    assert (settings.workers.min, settings.workers.max, settings.data.path) == (3, 3, ["d.txt"])
    other = load(MINIMAL + "workers: 2", "workers.max=4", "data.path=*.csv", "config.rope_theta=1e6", "revision=123")
    assert (other.workers.min, other.data.path) == (2, ["*.csv"])
    assert (other.config, other.revision) == ({"rope_theta": 1e6}, "123")
    assert load(MINIMAL, "memory=2GiB").memory == 2 << 30


def test_a_file_saved_on_windows(load):
    assert load("\ufeff" + MINIMAL.replace("\n", "\r\n\r\n")) == load(MINIMAL)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (MINIMAL + "bach_size: 2", [], "unknown key bach_size; did you mean batch_size?"),
        (MINIMAL, ["optimizer.warmup=2"], "unknown key optimizer.warmup; did you mean optimizer.warmup_steps?"),
        (MINIMAL + "seq_len: 2", [], "did you mean data.seq_len?"),
        (MINIMAL + "steps: 6", [], "line 6: steps is given twice"),
        (MINIMAL + "epochs: 1", [], "either steps or epochs"),
        (MINIMAL, ["steps=0"], "steps: input should be greater than 0"),
        (MINIMAL, ["optimizer.lr=.nan"], "optimizer.lr: input should be a finite number"),
        (MINIMAL, ["stages=many"], "stages: "),
        (MINIMAL, ["workers={min: 3, max: 2}"], "workers: min is above max"),
        (MINIMAL, ["data.columns.answer=a"], "data.columns.answer: input should be 'text'"),
        (MINIMAL, ["lora=true", "init=random"], "init cannot be random"),
        (MINIMAL, ["lora.rank=4"], "unknown key lora.rank"),
        (MINIMAL, ["optimizer={name: adafactor, shard: true}"], "adafactor has too little state to shard"),
        (MINIMAL, ["optimizer={name: muon, shard: true}"], "muon updates whole matrices"),
        (MINIMAL, ["optimizer.name=muon", "workers=0"], "with optimizer.name: muon their results cannot be checked"),
        (MINIMAL, ["optimizer.adamw_lr=1e-3"], "are for muon"),
        (MINIMAL, ["optimizer={warmup_steps: 1, warmup_ratio: 0.1}"], "either warmup_steps or warmup_ratio"),
        (MINIMAL, ["optimizer.decay_ratio=0.2"], "are for schedule: wsd"),
        (MINIMAL, ["optimizer.min_lr=1"], "min_lr is above lr"),
        (MINIMAL, ["early_stopping=true"], "early_stopping goes by the held-out loss"),
        (MINIMAL, ["checkpoint.keep_best=true"], "checkpoint.keep_best goes by the held-out loss"),
        (MINIMAL, ["patience=3"], "did you mean early_stopping.patience?"),
        (MINIMAL, ["growth.batch_size={start: 64, steps: 5}"], "start is above batch_size, 32"),
        (MINIMAL, ["objective=kto", "growth.batch_size={start: 1, steps: 5}"], "must be at least 2"),
        (MINIMAL, ["objective=dpo", "growth.seq_len={start: 8, steps: 5}"], "is for sft, not dpo"),
        (MINIMAL, ["growth.seq_len.start=8"], "growth.seq_len.steps is required"),
        (MINIMAL, ["local_steps.every=5", "optimizer.shard=true"], "none can be sharded"),
        (MINIMAL, ["packing.tokens=512", "microbatch_size=auto"], "not both"),
        (MINIMAL, ["workers=0", "compression.gradients=int8"], "their results cannot be checked"),
        (MINIMAL, ["steps"], "an override looks like"),
        ("model: m", [], "data is required; output is required"),
        ("model: [", [], "run.yaml, line 1"),
        ("", [], "must hold keys and values"),
    ],
)
def test_mistakes_are_named(load, text, overrides, message):
    with pytest.raises(InputError) as error:
        load(text, *overrides)
    assert message in str(error.value)
