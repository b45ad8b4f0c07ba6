"""Trains a small model on two ranks that Lightning starts. Each saves what it ends with."""

import sys

import lightning
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
        )

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def on_train_end(self):
        results = {"loss": self.trainer.callback_metrics["loss"], **self.state_dict()}
        outcome = {"backend": dist.group.WORLD.name(), "steps": self.global_step}
        torch.save(outcome | {"results": results}, f"rank{self.global_rank}")
        dist.barrier()  # The test waits only for rank 0, which starts the other.


if __name__ == "__main__":
    lightning.seed_everything(0)
    data = DataLoader(TensorDataset(torch.randn(32, 8), torch.randn(32, 1)), batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=sys.argv[1],
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), data)
