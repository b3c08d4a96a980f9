"""A small trainer for trying a deployment: a linear autoencoder of one field, alone or under torchrun.

It finds the server through BATCHWELL_ADDRESS and BATCHWELL_TOKEN, and works on any dataset.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
from torch import nn

import batchwell as bw

LENGTH = 32  # to which an axis that varies is cut or padded


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", help="needed where the server has several")
    parser.add_argument("--field", help="by default the largest")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def train(arguments: argparse.Namespace, device: torch.device) -> None:
    # With a timeout it also waits for a server that has yet to start.
    data = bw.connect(name=arguments.dataset, timeout=600)
    widths = {name: math.prod(size or LENGTH for size in field.shape) for name, field in data.fields.items()}
    name = arguments.field or max(widths, key=widths.__getitem__)
    lengths = {"max_length": LENGTH, "multiple_of": LENGTH} if None in data.fields[name].shape else {}
    loader = data.batches(arguments.batch_size, bw.Field(name, torch.float32, **lengths), seed=arguments.seed)

    torch.manual_seed(arguments.seed)
    model: nn.Module = nn.Sequential(nn.Linear(widths[name], 16), nn.Linear(16, widths[name])).to(device)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())

    rank = dist.get_rank() if dist.is_initialized() else 0
    for epoch in range(arguments.epochs):
        rows, total = 0, torch.zeros((), device=device)
        for batch in loader:
            x = nn.functional.normalize(batch.reshape(len(batch), -1).nan_to_num())
            loss = (model(x) - x).square().sum(1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rows, total = rows + len(x), total + loss.detach() * len(x)
        print(f"rank {rank}, epoch {epoch}: {rows:,} rows by {loader.transport}, loss {total / rows:.4f}", flush=True)


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(arguments, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
