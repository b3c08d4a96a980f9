"""Sources: the ways in which stored rows reach a trainer's device. All give the same values."""

import torch

from batchwell.client.gather.joined import JoinedSource
from batchwell.client.gather.served import served_source, span_source_for
from batchwell.client.gather.source import Block, Source, StreamRequest
from batchwell.client.gather.span_source import Projection
from batchwell.client.link.routes import Route
from batchwell.client.rows.joined import JoinedRoute
from batchwell.protocol.description import Description

__all__ = ["Block", "Projection", "Source", "StreamRequest", "source_for", "span_source_for"]


def source_for(
    route: Route | JoinedRoute, description: Description, device: torch.device, projection: Projection | None = None
) -> Source:
    if isinstance(route, JoinedRoute):
        return JoinedSource(route, device, projection)
    return served_source(route, description, device, projection)
