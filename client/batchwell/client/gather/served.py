"""Which source reads one served dataset by a route."""

import torch

from batchwell.client.gather.gpu import GpuSource
from batchwell.client.gather.host import HostSource
from batchwell.client.gather.parts import PartsSource, PartsSpanSource
from batchwell.client.gather.source import Source
from batchwell.client.gather.span_source import Projection, SpanSource
from batchwell.client.gather.wire import WireSource
from batchwell.client.link.parts import RouteToParts
from batchwell.client.link.routes import Route
from batchwell.protocol.description import Description


def served_source(
    route: Route, description: Description, device: torch.device, projection: Projection | None
) -> Source:
    if projection is not None:
        return span_source_for(route, description, device, projection)
    if isinstance(route, RouteToParts):
        return PartsSource(route, device)
    if route.attachment is None:
        return WireSource(route.endpoint, description, device)
    return (GpuSource if route.on_gpu else HostSource)(route.attachment, device)


def span_source_for(route: Route, description: Description, device: torch.device, projection: Projection) -> SpanSource:
    if isinstance(route, RouteToParts):
        return PartsSpanSource(route, description, device, projection)
    return SpanSource(route, description, device, projection)
