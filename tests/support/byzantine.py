"""Ways for a worker process to return wrong results."""

from dataclasses import dataclass
from pathlib import Path

import torch

from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.span import SpanModel
from swarm.model.training.stage import PipelineStage
from swarm.wire import swarm_pb2 as pb
from swarm.worker.serving.rounds import RoundRunner
from swarm.worker.training.engine import TrainingEngine
from swarm.worker.training.state.flat_params import FlatParams
from swarm.worker.training.state.parameter_store import ParameterStore
from swarm.worker.training.state.sparse_updates import TopKUpdates

SPOILERS = {
    "noise": lambda tensor: tensor + 0.2 * tensor.std() * torch.randn_like(tensor),
    "flip": torch.neg,
    "nan": lambda tensor: tensor * torch.nan,
    "shrink": lambda tensor: tensor * 1e-6,
    "shape": lambda tensor: tensor[..., :-1],
    "rounding": lambda tensor: tensor * (1 + 2e-6 * torch.randn_like(tensor)),  # as another device would
}


@dataclass(frozen=True)
class Cheat:
    """`where` is a method below, or the type of a message that is spoilt as it leaves. It begins at step `since`."""

    where: str
    how: str
    since: int = 0

    def fired(self, folder):
        return Path(folder, "cheated").exists()

    def install(self, worker, folder):
        step = [0]
        inputs = TrainingEngine._inputs

        def note_step(engine, route, hidden):
            step[0] = route.step
            return inputs(engine, route, hidden)

        def spoil(tensor):
            if tensor is None or step[0] < self.since:
                return tensor
            Path(folder, "cheated").touch()
            return SPOILERS[self.how](tensor)

        TrainingEngine._inputs = note_step
        getattr(self, f"_{self.where}", self._message)(worker, spoil)

    def _activations(self, worker, spoil):
        forward = PipelineStage.forward
        loss = PipelineStage.loss
        PipelineStage.forward = lambda *arguments: spoil(forward(*arguments))
        PipelineStage.loss = lambda *given, **named: (lambda value, gradient: (value, spoil(gradient)))(
            *loss(*given, **named)
        )

    def _scores(self, worker, spoil):
        score = PipelineStage.score
        PipelineStage.score = lambda *arguments: spoil(score(*arguments))

    def _gradients(self, worker, spoil):
        backward = PipelineStage.backward
        PipelineStage.backward = lambda stage, output, gradient, *rest, **named: backward(
            stage, output, spoil(gradient), *rest, **named
        )

    def _accumulator(self, worker, spoil):
        contribution = ParameterStore.contribution
        ParameterStore.contribution = lambda *arguments: spoil(contribution(*arguments))

    def _weights(self, worker, spoil):
        apply = ParameterStore.apply

        def spoilt(engine, *arguments):
            apply(engine, *arguments)
            for group in engine.groups.values():
                group.rows[0].write(group.whole, spoil(group.rows[0].read(group.whole)))

        ParameterStore.apply = spoilt

    def _drift(self, worker, spoil):
        drift = FlatParams.drift
        encode = TopKUpdates.encode

        def spoilt(updates, bucket):
            FlatParams.drift = lambda *arguments: spoil(drift(*arguments))
            data = encode(updates, bucket)
            FlatParams.drift = drift
            return data

        TopKUpdates.encode = spoilt

    def _labels(self, worker, spoil):
        send = worker.send

        def spoilt(peer, message, payload):
            if isinstance(message, pb.Forward) and spoil(payload) is not payload:
                message.tokens.labels = message.tokens.ids
                message.loss_weight *= 2
            send(peer, message, payload)

        worker.send = spoilt

    def _message(self, worker, spoil):
        send = worker.send
        worker.send = lambda peer, message, payload: send(
            peer, message, spoil(payload) if type(message).__name__ == self.where else payload
        )

    def _decode(self, worker, spoil):
        run = ModelRunner.run
        ModelRunner.run = lambda runner, blocks, inputs: (
            spoil if inputs.counts.max() == 1 and inputs.positions.all() else torch.clone
        )(run(runner, blocks, inputs))

    def _withholding(self, worker, spoil):
        """It answers pings and questions about its rounds, and runs none."""
        RoundRunner.work = lambda runner: spoil(runner._queue.pop().hidden)

    def _blocks(self, worker, spoil):
        run = SpanModel.run
        SpanModel.run = lambda *arguments: spoil(run(*arguments))
        run_batch = ModelRunner.run
        ModelRunner.run = lambda *arguments: spoil(run_batch(*arguments))

    def _backward(self, worker, spoil):
        run = SpanModel.run

        def spoilt(*arguments):
            if (output := run(*arguments)).requires_grad:
                output.register_hook(spoil)
            return output

        SpanModel.run = spoilt

    def _one_microbatch(self, worker, spoil):
        """No cheat, when every worker has it: the data's own doing."""
        last_stage = TrainingEngine.last_stage

        def spoilt(engine, route, *rest):
            engine._inputs(route, rest[0])  # This notes the step.
            weighted = pb.Forward()
            weighted.CopyFrom(route)
            if (route.step, route.microbatch) == (self.since, 5 if self.how == "shrink" else 0):
                weighted.loss_weight = spoil(torch.tensor(route.loss_weight)).item()
            return last_stage(engine, weighted, *rest)

        TrainingEngine.last_stage = spoilt

    def _state(self, worker, spoil):
        finish = ParameterStore.finish_sum

        def spoilt(engine, bucket, with_state):
            payload, squared_norm = finish(engine, bucket, True)
            return torch.cat([payload[:1], spoil(payload[1:])]), squared_norm

        ParameterStore.finish_sum = spoilt
