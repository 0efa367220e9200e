import sys
from pathlib import Path

from market.protocol.task import Task
from node.worker.calls import Run, WorkerCall

ROOT = Path(__file__).parents[2]
ERRANDS = (sys.executable, "-P", str(Path(__file__).with_name("errands.py")))


async def send_on_errand(worker, store, source, inputs=(), seconds=60, **fields):
    work = store.write(source.encode())
    action = Run(task=Task(units=1, inputs=(), parameters={}), state=None)
    call = WorkerCall(kind="errand", work=work, action=action, **fields)
    product = await worker.call(call, store, (work, *inputs), seconds)
    return store.read(product.blobs["output"]).decode()
