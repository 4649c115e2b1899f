"""Weights, gradients and AdamW sharded by rows over the ranks of a torchrun job, with FSDP2."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ngu.learner.weights import Weights, trained
from ngu.model.base import Model
from ngu.model.fused import FusedModel

# For each parameter of a unit that FSDP has gathered: it and its gradient in bf16, and in fp32 the
# gradient's copy for the reduction and the head's sum over chunks.
GATHERED_BYTES = 12


class ShardedWeights(Weights):
    """`whole` is a gathered copy in the run's dtype, for sampling, syncing and saving."""

    def __init__(
        self, model: Model, dtype: torch.dtype, lr: float, load_copy: Callable[[], Model]
    ) -> None:
        self.rank, self.ranks, self.dtype = dist.get_rank(), dist.get_world_size(), dtype
        kind = model.head.weight.device.type
        self.group = cast(Any, dist.new_group(backend="nccl" if kind == "cuda" else "gloo"))
        self.mesh = DeviceMesh.from_group(self.group, kind)
        sizes = [sum(p.numel() for p in unit.parameters()) for unit in (model, *model.blocks)]
        gathered = sizes[0] - sum(sizes[1:]) + 2 * max(sizes[1:], default=0)
        self.transient_bytes = GATHERED_BYTES * gathered

        if isinstance(model, FusedModel):
            vars(model)["original"] = None  # its views would keep the unsharded weights alive
        # A view is a danger only if it is changed in place, and these modules' outputs never are.
        ours = "FSDP(Layer|FusedModel|GeneralModel)"
        warnings.filterwarnings("ignore", rf".*\({ours}\) returned a view")
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for unit in (*model.blocks, model):
            sharded = fully_shard(unit, mesh=self.mesh, mp_policy=policy)
            # A sum, since each token's loss is already divided by the whole batch's count.
            sharded.set_gradient_divide_factor(1)
            sharded.set_force_sum_reduction_for_comms(True)
        self.shards = cast(dict[str, DTensor], trained(model))

        self.whole = load_copy()
        self.parameters = list(trained(self.whole).values())
        self._optimize({name: p.to_local().detach() for name, p in self.shards.items()}, lr)
        for name, master in self.masters.items():  # FSDP adds to a gradient that is already there
            assert master.grad is not None
            self.shards[name].grad = self._spread(name, master.grad)
        self._refresh()

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def first_row(self, name: str) -> int:
        return self.rank * -(-len(self.shards[name]) // self.ranks)

    def _whole_masters(self) -> Iterator[Tensor]:
        """In the first rank's host memory. The others keep what they have."""
        for parameter, (name, master) in zip(self.parameters, self.masters.items(), strict=True):
            whole = self._spread(name, master).full_tensor()
            yield parameter.data if self.rank else whole.cpu()

    @torch.no_grad()
    def _refresh(self) -> None:
        for parameter, (name, master) in zip(self.parameters, self.masters.items(), strict=True):
            parameter.copy_(self._spread(name, master.to(self.dtype)).full_tensor())

    def _spread(self, name: str, rows: Tensor) -> DTensor:
        like = self.shards[name]
        return DTensor.from_local(
            rows, self.mesh, like.placements, shape=like.shape, stride=like.stride()
        )
