"""This is Horovod's PyTorch API on torch.distributed. Write `import tensorbid.hvd as hvd`."""

from typing import TYPE_CHECKING

from node.rig.horovod.batchnorm import SyncBatchNorm as SyncBatchNorm
from node.rig.horovod.collectives import Compression as Compression
from node.rig.horovod.collectives import allgather as allgather
from node.rig.horovod.collectives import allreduce as allreduce
from node.rig.horovod.collectives import allreduce_ as allreduce_
from node.rig.horovod.collectives import alltoall as alltoall
from node.rig.horovod.collectives import broadcast as broadcast
from node.rig.horovod.collectives import broadcast_ as broadcast_
from node.rig.horovod.collectives import grouped_allgather as grouped_allgather
from node.rig.horovod.collectives import grouped_allreduce as grouped_allreduce
from node.rig.horovod.collectives import grouped_allreduce_ as grouped_allreduce_
from node.rig.horovod.collectives import grouped_reducescatter as grouped_reducescatter
from node.rig.horovod.collectives import reducescatter as reducescatter
from node.rig.horovod.handles import Op
from node.rig.horovod.handles import allgather_async as allgather_async
from node.rig.horovod.handles import allreduce_async as allreduce_async
from node.rig.horovod.handles import allreduce_async_ as allreduce_async_
from node.rig.horovod.handles import alltoall_async as alltoall_async
from node.rig.horovod.handles import barrier as barrier
from node.rig.horovod.handles import broadcast_async as broadcast_async
from node.rig.horovod.handles import broadcast_async_ as broadcast_async_
from node.rig.horovod.handles import grouped_allgather_async as grouped_allgather_async
from node.rig.horovod.handles import grouped_allreduce_async as grouped_allreduce_async
from node.rig.horovod.handles import grouped_allreduce_async_ as grouped_allreduce_async_
from node.rig.horovod.handles import grouped_reducescatter_async as grouped_reducescatter_async
from node.rig.horovod.handles import poll as poll
from node.rig.horovod.handles import reducescatter_async as reducescatter_async
from node.rig.horovod.handles import synchronize as synchronize
from node.rig.horovod.join import join as join
from node.rig.horovod.omissions import ADVICE, left_out
from node.rig.horovod.optimizer import DistributedOptimizer as DistributedOptimizer
from node.rig.horovod.process_sets import ProcessSet as ProcessSet
from node.rig.horovod.process_sets import add_process_set as add_process_set
from node.rig.horovod.process_sets import global_process_set as global_process_set
from node.rig.horovod.process_sets import remove_process_set as remove_process_set
from node.rig.horovod.sparse import sparse_allreduce_async as sparse_allreduce_async
from node.rig.horovod.startup import init as init
from node.rig.horovod.startup import shutdown as shutdown
from node.rig.horovod.state import allgather_object as allgather_object
from node.rig.horovod.state import broadcast_object as broadcast_object
from node.rig.horovod.state import broadcast_optimizer_state as broadcast_optimizer_state
from node.rig.horovod.state import broadcast_parameters as broadcast_parameters
from node.rig.horovod.world import ccl_built as ccl_built
from node.rig.horovod.world import cuda_built as cuda_built
from node.rig.horovod.world import ddl_built as ddl_built
from node.rig.horovod.world import gloo_built as gloo_built
from node.rig.horovod.world import gloo_enabled as gloo_enabled
from node.rig.horovod.world import is_initialized as is_initialized
from node.rig.horovod.world import local_rank as local_rank
from node.rig.horovod.world import local_size as local_size
from node.rig.horovod.world import mpi_built as mpi_built
from node.rig.horovod.world import mpi_enabled as mpi_enabled
from node.rig.horovod.world import mpi_threads_supported as mpi_threads_supported
from node.rig.horovod.world import nccl_built as nccl_built
from node.rig.horovod.world import rank as rank
from node.rig.horovod.world import rocm_built as rocm_built
from node.rig.horovod.world import size as size
from node.rig.matching import CollectiveError

Average, Sum, Adasum, Min, Max, Product = Op
HorovodInternalError = CollectiveError

# Type checkers take the public names from the imports that repeat a name, and the two lines above.
if not TYPE_CHECKING:
    _INTERNAL = ("ADVICE", "CollectiveError", "Op", "TYPE_CHECKING", "left_out")
    __all__ = [name for name in dir() if not name.startswith("_") and name not in _INTERNAL]

    def __getattr__(name):
        if name in ADVICE:
            raise left_out(name)
        raise AttributeError(f"module 'tensorbid.hvd' has no attribute {name!r}")
