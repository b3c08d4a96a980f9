"""`batchwell doctor`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import typer

from batchwell.cli import reaching
from batchwell.protocol.errors import BatchwellError
from batchwell.server.terminal import printable

if TYPE_CHECKING:
    from batchwell.client.link.answers import Answer
    from batchwell.client.link.endpoint import Endpoint
    from batchwell.protocol.description import Description


class _Finding(NamedTuple):
    transport: str
    works: bool
    detail: str  # what was tried, or the cause and the fix


def doctor(
    address: reaching.Address = None,
    *,
    token_file: reaching.TokenFile = None,
    tls: reaching.UseTls = False,
    tls_ca: reaching.TlsCa = None,
    tls_cert: reaching.TlsCert = None,
    tls_key: reaching.TlsKey = None,
) -> None:
    """Try each transport from here, and say how to get those that are not available.

    Run it where the trainer runs. It fails if some dataset cannot be read at all.
    """
    endpoints = reaching.endpoints(address, token_file, tls, tls_ca, tls_cert, tls_key)
    in_parts: set[str] = set()
    are_readable = [_check_server(endpoint, in_parts) for endpoint in endpoints]
    are_readable += [_check_parts(endpoints, name) for name in sorted(in_parts)]
    if not all(are_readable):
        raise typer.Exit(1)


def _check_parts(endpoints: Sequence["Endpoint"], name: str) -> bool:
    """Print whether a trainer could join the parts. One address may mean a check of one server, which has only one."""
    from batchwell.client.link.channels import Interrupted
    from batchwell.client.link.outage import FIRST_CONTACT_SECONDS
    from batchwell.client.link.parts import Parts

    print()
    try:
        whole = Parts(endpoints, name, FIRST_CONTACT_SECONDS).description
    except (BatchwellError, Interrupted, ValueError) as error:
        _print_line(f"{name}: the parts do not join. {error}")
        return isinstance(error, Interrupted) and len(endpoints) == 1
    _print_line(f"{name}: the parts join into {whole.schema.rows:,} rows with fingerprint {whole.full_fingerprint}.")
    return True


def _check_server(endpoint: "Endpoint", in_parts: set[str]) -> bool:
    """Print what works, and return whether every dataset can be read somehow. `in_parts` gains its parts' names."""
    from batchwell.cli import report
    from batchwell.client.link.answers import Answer
    from batchwell.client.link.channels import Interrupted
    from batchwell.client.link.endpoint import Loading

    try:
        answer = Answer(endpoint, endpoint.list_datasets())
        descriptions = [answer.describe(info.name) for info in answer.listing.datasets]
    except Loading as cause:
        _print_line(f"{cause}. Trainers wait for it; run this again once it is ready.")
        return False
    except Interrupted as cause:
        _print_line(f"No Batchwell server answers at {cause}")
        _print_line(
            "  Check that `batchwell serve` runs. To be reached from another machine or container, it needs "
            "--listen 0.0.0.0:PORT and a token, and that port must be open."
        )
        return False
    except (BatchwellError, ValueError) as error:
        _print_line(str(error))
        return False

    _print_line(f"{endpoint.address} answers from {'this' if answer.is_on_this_host else 'another'} host.")
    is_readable = True
    for description in descriptions:
        print()
        name = f"{description.name}, {description.part}" if description.part else description.name
        _print_line(f"{name}, in {' and '.join(each.label for each in description.placements)}")
        if part := report.part_of(description):
            _print_line(f"  It has {report.format_part(part)}")
            in_parts.add(description.name)
        findings = [
            *_try_cuda_ipc(answer, description),
            _try_shared_memory(answer, description),
            _try_wire(answer, description),
        ]
        for each in findings:
            _print_line(f"  {each.transport:<13}  {'works' if each.works else 'not available'}: {each.detail}")
        is_readable &= any(each.works for each in findings)
    return is_readable


def _try_cuda_ipc(answer: "Answer", description: "Description") -> Iterator[_Finding]:
    if not any(each.gpu_uuid for each in description.placements):
        yield _Finding("cuda-ipc", False, "the data is not on a GPU. If it fits on one, serve it with --device cuda:0.")
        return
    try:
        gpus = _visible_gpus()
    except BatchwellError as error:
        fix = "Run the trainer on Linux, on the server's GPU (in Docker: --gpus all), with a CUDA build of torch."
        yield _Finding("cuda-ipc", False, f"{error}. {fix}")
        return
    for index, uuid in enumerate(gpus):
        finding = _try_mapping("cuda-ipc", answer, description, uuid)
        yield finding._replace(detail=f"on cuda:{index}, {finding.detail}")


def _visible_gpus() -> list[bytes]:
    if sys.platform != "linux":
        raise BatchwellError("this is not Linux")
    from batchwell.protocol.segments.cuda import gpu_count, gpu_uuid

    if not gpu_count():
        raise BatchwellError("this process sees no GPU")
    return [gpu_uuid(index) for index in range(gpu_count())]


def _try_shared_memory(answer: "Answer", description: "Description") -> _Finding:
    if all(each.gpu_uuid for each in description.placements):
        return _Finding("shared-memory", False, "the data is on a GPU. To train on the CPU, serve with --device cpu.")
    return _try_mapping("shared-memory", answer, description, None)


def _try_mapping(transport: str, answer: "Answer", description: "Description", gpu_uuid: bytes | None) -> _Finding:
    from batchwell.client.link.routes import mapped_route

    success = "mapped the data, and it agrees with the server's."
    return _try(transport, lambda: mapped_route(answer, description.name, gpu_uuid), success)


def _try_wire(answer: "Answer", description: "Description") -> _Finding:
    import numpy as np

    def read() -> object:
        columns = [*description.schema.fields, *(field.offsets for field in description.schema.varying)]
        return answer.endpoint.read_rows(description.ref, columns, np.zeros(1, np.int64))

    return _try("wire", read, "read a row.")


def _try(transport: str, attempt: Callable[[], object], success: str) -> _Finding:
    from batchwell.client.link.channels import Interrupted

    try:
        attempt()
    except (BatchwellError, Interrupted, ValueError) as error:
        return _Finding(transport, False, str(error))
    return _Finding(transport, True, success)


def _print_line(line: str) -> None:
    print(printable(line), flush=True)
