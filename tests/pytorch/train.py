"""A training loop that logs its global batches, saves a checkpoint, and can die in mid-epoch."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import recordmill

GLOBAL_BATCH, EPOCHS = 12, 3


def main(data, folder, kind, last_step):
    distributed.init_process_group("gloo")
    ranks, is_stateful, checkpoint = (
        distributed.get_world_size(),
        kind == "stateful",
        folder / "state",
    )
    reader = recordmill.RecordReader(data, features=["n", "x"])
    sampler = recordmill.Sampler(reader, GLOBAL_BATCH // ranks, seed=7)
    loader = (StatefulDataLoader if is_stateful else DataLoader)(
        reader,
        batch_sampler=sampler,
        collate_fn=recordmill.collate,
        num_workers=2,
        persistent_workers=True,
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    first_epoch = steps = 0
    if checkpoint.exists():
        first_epoch, steps, state = torch.load(checkpoint)
        (loader if is_stateful else sampler).load_state_dict(state)
    for epoch in range(first_epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for step, batch in enumerate(loader, sampler.step + 1):
            model(batch["x"]).sum().backward()
            gathered = [torch.empty_like(batch["n"]) for _ in range(ranks)]
            distributed.all_gather(gathered, batch["n"])
            steps += 1
            if distributed.get_rank() == 0:
                with open(folder / "batches", "a") as log:
                    print(json.dumps(sorted(torch.cat(gathered).tolist())), file=log)
                state = loader.state_dict() if is_stateful else sampler.state_dict(step)
                torch.save((epoch, steps, state), checkpoint)
            distributed.barrier()
            if steps == last_step:
                os.killpg(0, signal.SIGKILL)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
