"""Which nodes a worker may wait for, and in which order, as Ray's label selectors.

The autoscaler judges a node that it could buy by the labels in its cluster file, and Ray judges a running node by the
labels that it really has. A selector must be right for both.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

Labels = Mapping[str, str]
Selector = dict[str, str]

NODE_ID = "ray.io/node-id"
NODE_TYPE = "ray.io/node-group"
GPU_TYPE = "ray.io/accelerator-type"

WITHOUT_BF16 = "T4", "V100", "P100", "P4"
_AMPERE = "A2", "A10", "A10G", "A16", "A30", "A40", "A100", "A100-40G", "A100-80G"
_WITH_FP8 = "L4", "L40", "L40S", "H20", "H100", "H200", "B200", "B300", "GB200", "GB300", "RTX-PRO-6000"
_LACKING = {"bf16": WITHOUT_BF16, "fp8": WITHOUT_BF16 + _AMPERE}
_SOLD_OUT_SECONDS = 600.0  # After a failed launch, a node type comes last for this long.


def _any_of(values: Iterable[str]) -> str:
    return f"in({','.join(sorted(values))})"


def _none_of(values: Iterable[str]) -> str:
    return "!" + _any_of(values)


def avoiding_node(node: str) -> Selector:
    return {NODE_ID: f"!{node}"} if node else {}


class NodeSelector:
    """Keeps the autoscaler from buying GPUs that the run would refuse, and from insisting on a sold-out type."""

    def __init__(
        self,
        shunned: str,
        gpu_precision: str | None,
        types: Mapping[str, Labels],
        nodes: Iterable[Labels],
        notify: Callable[[str], None],
    ) -> None:
        """`types` has the labels in the cluster file, where there is one to read, and `nodes` are alive now."""
        self._shunned = shunned
        self._precision = gpu_precision
        self._types = types
        self._notify = notify
        self._refused_gpus = set(_LACKING.get(gpu_precision or "", ()))
        self._known_gpus = {*_AMPERE, *_WITH_FP8}
        self._known_gpus.update(labels[GPU_TYPE] for labels in types.values() if GPU_TYPE in labels)
        self._first_nodes = {labels[NODE_ID] for labels in nodes}
        self._needs_gpu_label = False
        self._sold_out: list[str] = []  # The type that failed last is first.

    def note_gpu(self, node_type: str, gpu: str) -> None:
        """Take note of the GPU that a node type turns out to have.

        The autoscaler takes a type with no label for one that is not refused, and would buy it up to its maximum.
        Such a type can only be ruled out by asking for labels that it does not have.
        """
        self._known_gpus.add(gpu)
        is_labelled = GPU_TYPE in self._types.get(node_type, {})
        if gpu in self._refused_gpus and not is_labelled and not self._needs_gpu_label:
            self._needs_gpu_label = True
            self._notify(
                f"warning: {node_type} nodes have {gpu} GPUs, which lack {self._precision}. Only node types whose "
                f"{GPU_TYPE} label names a GPU that has it are asked for; to use the {gpu}, set precision: "
                f"{'fp16' if gpu in WITHOUT_BF16 else 'bf16'}"
            )

    def note_nodes(self, nodes: Iterable[Labels]) -> None:
        """Learn from the nodes that the autoscaler has added since the start."""
        for labels in nodes:
            if GPU_TYPE not in labels:
                continue
            if NODE_TYPE in labels and labels[NODE_ID] not in self._first_nodes:
                self.note_gpu(labels[NODE_TYPE], labels[GPU_TYPE])
            else:
                self._known_gpus.add(labels[GPU_TYPE])

    def note_failed_launches(self, seconds_ago: Mapping[str, float]) -> None:
        """`seconds_ago` has each node type's last failure."""
        recent = [name for name, seconds in seconds_ago.items() if seconds < _SOLD_OUT_SECONDS]
        for name in recent:
            if name not in self._sold_out:
                self._report_sold_out(name)
        self._sold_out = sorted(recent, key=seconds_ago.__getitem__)

    def _report_sold_out(self, name: str) -> None:
        problem = f"the cloud did not launch a node of type {name}"
        if name in self._types and self._types[name].get(NODE_TYPE) != name:
            self._notify(f"warning: {problem}; for others to be tried, give it the label {NODE_TYPE}: {name}")
        else:
            self._notify(f"{problem}, so any other type is tried first; `ray status` says why")

    def selectors(self, node_type: str | None = None, reserved: Collection[str] = ()) -> list[Selector]:
        """Return the selectors in order of preference. The `reserved` nodes, by id, are better left to larger workers.

        The last admits every sold-out type, so that a node of it which did start is used, and so that it is tried
        again when nothing else is left.
        """
        required = avoiding_node(self._shunned)
        if self._needs_gpu_label:
            required[GPU_TYPE] = _any_of(self._known_gpus - self._refused_gpus)
        elif self._refused_gpus:
            required[GPU_TYPE] = _none_of(self._refused_gpus)
        counts = range(len(self._sold_out), 0, -1)
        preferred = [required | {NODE_TYPE: _none_of(self._sold_out[:count])} for count in counts]
        selectors = [required | {NODE_TYPE: node_type}] if node_type else [*preferred, required]
        if not reserved:
            return selectors
        elsewhere = {NODE_ID: _none_of(filter(None, [self._shunned, *reserved]))}
        return [selectors[0] | elsewhere, *selectors]
