"""Two ranks of Lightning on the simulator. Each reports what it saw in a file of the given directory."""

import json
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler

import torchferry as ferry
from torchferry.lightning import PredictionWriter, Prefetch, SimAccelerator

TYPE = ferry._sim.device_type()
report = {"trained": [[], []], "written": []}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def on_fit_start(self):
        # On cuda, Lightning broadcasts the weights on a side stream and never waits for it.
        torch.accelerator.synchronize()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert batch.device == torch.device(TYPE, self.global_rank)
        return batch

    def training_step(self, batch, batch_idx):
        report["trained"][self.current_epoch] += batch.tolist()
        return self.layer(batch.float().unsqueeze(1)).mean()

    def predict_step(self, batch, batch_idx):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def write(prediction, batch_indices, batch_idx, dataloader_idx):
    report["written"] += zip(prediction.tolist(), batch_indices, strict=True)


def make_trainer(*callbacks):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    accelerator = SimAccelerator() if TYPE == "sim" else TYPE
    return pl.Trainer(accelerator=accelerator, devices=2, callbacks=list(callbacks), max_epochs=2, **quiet)


loader = DataLoader(range(16), batch_size=2)
trainer = make_trainer(Prefetch(), PredictionWriter(write))
trainer.fit(Model(), loader)
trainer.predict(Model(), loader, return_predictions=False)

rank, device = trainer.global_rank, trainer.strategy.root_device
sharded = DataLoader(range(16), batch_size=2, sampler=DistributedSampler(range(16), shuffle=False))
report["self_sharded"] = torch.cat(make_trainer().predict(Model(), ferry.prefetch(sharded, device))).tolist()
try:
    make_trainer().fit(Model(), ferry.prefetch(loader, device))
except RuntimeError as error:
    report["error"] = str(error)
report["contexts"] = ferry.sim.contexts()
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(report))
torch.distributed.barrier()
