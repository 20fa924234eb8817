"""A training engine in this process."""

import json
from types import SimpleNamespace

from swarm.scheduling.training.planning.layout import groups_of
from swarm.settings import parse_settings
from swarm.storage.model_files import ModelFiles
from swarm.wire import swarm_pb2 as pb
from swarm.worker.device import find_device
from swarm.worker.file_access import DirectFileAccess
from swarm.worker.training.context import TrainingContext
from swarm.worker.training.engine import TrainingEngine


def engine_of(settings, stages=(0, 1), activation_bytes=0, kind="cpu", **partition):
    config = ModelFiles(settings["model"]).read_json("config.json")
    spec = pb.RunSpec(settings=parse_settings(settings).model_dump_json(), config=json.dumps(config))
    engine = TrainingEngine(
        TrainingContext(spec),
        find_device(kind=kind),
        pb.Profile(block_activation_bytes=[activation_bytes] * 4, tokens=1),
        SimpleNamespace(
            report=print,
            group=None,
            note_progress=lambda: None,
            note_saved_chunk=lambda: None,
            note_device_work=lambda _: None,
            file_access=DirectFileAccess(),
        ),
    )
    partition = {"bounds": [0, 2, 4], "tied": config["tie_word_embeddings"], "precision": "fp32"} | partition
    load = pb.Load(partition=partition, stages=stages)
    engine.parameters.load(load)
    engine.retain(load.partition, stages, groups_of(load.partition, stages))
    return engine
