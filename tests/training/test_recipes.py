"""Muon, growing batches, the best checkpoint and early stopping, in real workers against a plain loop."""

import pytest

from tests.support.fault_scenario import ordeal
from tests.support.reference_trainer import assert_exact, make_settings, train_alone, weight_error

pytestmark = pytest.mark.slow
MUON = {"name": "muon", "lr": 2e-3, "weight_decay": 0.5, "no_decay": ["norm"], "clip_norm": 1.0, "schedule": "cosine"}


def test_muon_through_kills_a_join_and_a_resume(tmp_path):
    """Its bf16 iteration turns a last bit of a gradient into a hundredth of the update, in torch's own as well."""
    settings = make_settings(tmp_path, model_changes={"tie_word_embeddings": True}, optimizer=MUON, backup="auto")
    runs = ordeal(settings, {"offload": {"optimizer": "disk"}})
    assert_exact(settings, *runs, tolerance=1e-3, weight_tolerance=0.01)
    assert weight_error(settings, train_alone(settings, lose_rows_at=5), train_alone(settings)) > 0.03
