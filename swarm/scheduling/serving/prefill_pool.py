"""Which blocks the workers that only prefill should hold.

KV cache pages move only between hops with the same blocks, so these workers copy the spans of the decoding workers.
"""

from collections.abc import Sequence

from swarm.scheduling.ranges import gaps
from swarm.scheduling.serving.placement import SpanAssignment, throughputs


def shortest_chain(blocks: int, spans: Sequence[range]) -> list[range]:
    """Return the fewest of these spans that cover the model, in order, or none if they leave a gap."""
    chain: list[range] = []
    while (reached := chain[-1].stop if chain else 0) < blocks:
        onward = [span for span in spans if reached in span]
        if not onward:
            return []
        chain.append(max(onward, key=lambda span: (span.stop, -span.start)))
    return chain


def prefill_span(
    blocks: int, worker: SpanAssignment, others: Sequence[SpanAssignment], decoders: Sequence[SpanAssignment]
) -> range:
    """Return the span that contains a decoding span which the other prefill workers cover least.

    A worker stays where it is if no span is better. One that is too small for any decoding span fills gaps instead.
    """
    length = worker.capacity
    chain = shortest_chain(blocks, [decoder.span for decoder in decoders])
    spans = [range(first, first + length) for first in range(blocks - length + 1)]
    aligned = [span for span in spans if any(span.start <= hop.start and hop.stop <= span.stop for hop in chain)]
    # Replicas are counted, and not timed, as noise in the timings would move workers about.
    replicas = throughputs(blocks, [SpanAssignment(other.capacity, len(other.span), other.span) for other in others])
    return min(aligned or spans, key=lambda span: (sorted(replicas[span.start : span.stop]), span != worker.span))


def is_spare(blocks: int, worker: SpanAssignment, decoders: Sequence[SpanAssignment]) -> bool:
    """Return whether the other decoding workers serve every block."""
    return not gaps(blocks, (other.held for other in decoders if other is not worker))
