"""The weight-transfer engine `ngu`. Only vLLM's processes import this."""

from dataclasses import dataclass

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly

from ngu.workers.channel import Channel, Layout, nccl_version


@dataclass
class Invitation(WeightTransferInitInfo):
    host: str
    port: int
    first_rank: int  # of this server's processes
    size: int
    device: str
    timeout_s: float
    nccl: str = ""  # the trainer's version, on a GPU


@dataclass
class Update(WeightTransferUpdateInfo):
    layout: Layout


class Receiver(WeightTransferEngine[Invitation, Update]):
    init_info_cls, update_info_cls = Invitation, Update
    channel: Channel | None = None

    def init_transfer_engine(self, info: Invitation) -> None:
        self.shutdown()
        if info.device != self.device.type:
            raise ValueError(f"the trainer is on {info.device}, and this worker on {self.device}")
        if info.nccl != (ours := nccl_version(self.device)):
            raise ValueError(
                f"the trainer has NCCL {info.nccl} and this worker {ours}, which cannot connect. "
                "Install the same torch for both"
            )
        p = self.parallel_config
        rank = info.first_rank + p.data_parallel_index * p.world_size + p.rank
        self.channel = Channel((info.host, info.port), rank, info.size, self.device, info.timeout_s)

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, info: Update) -> None:
        assert self.channel
        try:
            # A layerwise reload keeps each tensor until its layer is whole.
            self.model.load_weights(self.channel.receive(info.layout, reloads_directly(self.model)))
        except Exception:
            self.shutdown()  # so that no peer waits for us
            raise

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        if self.channel:
            self.channel.close()
        self.channel = None
