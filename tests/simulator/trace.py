"""Tells one run as lines that a person can follow."""

from market.base.errors import TensorbidError
from market.protocol import wire
from market.protocol.lease import Delivery, Order
from market.protocol.machine import Asked, Note, Outcome, Reply, Send, Start, Transition
from market.protocol.messages import Voucher
from market.protocol.signing import Signed
from market.protocol.verifier_lease import Fault


class Trace:
    def __init__(self):
        self.lines = []

    def begin(self, world):
        self._world = world
        self.lines += [f"{name}: {value}" for name, value in vars(world.scenario).items()]

    def line(self, who, what):
        self.lines.append(f"{self._world.clock.now:8.2f}  {who:<11} {what}")

    def step(self, who, subject, event, actions):
        told = [self._event(event), *map(self._action, actions)]
        for text in filter(None, told):
            self.line(who, f"{subject}: {text.rstrip()}")

    def _event(self, event):
        if isinstance(event, Asked):
            name = event.method.name if event.method else type(event.request).__name__
            return f"is asked {name} by {self._name(event.caller)} {self._show(event.request)}"
        if isinstance(event, Outcome) and event.result is not None:
            shown = self._show(event.result)
            return f"{self._work(event.start.work)} {f'gives {shown}' if shown else 'succeeds'}"
        return None

    def _action(self, action):
        if isinstance(action, Transition):
            return f"=> {action.target.name}, since {action.reason}"
        if isinstance(action, Start):
            return f"starts {self._work(action.work)}"
        if isinstance(action, Reply) and isinstance(action.result, TensorbidError):
            return f"refuses {self._name(action.asked.caller)}: {action.result}"
        return action.text if isinstance(action, Note) else None

    def _work(self, work):
        if isinstance(work, Send):
            return f"{work.method.name} to {self._name(work.to)}"
        parts = work if isinstance(work, tuple) else ()
        return " ".join(filter(None, (type(work).__name__, *map(self._show, parts))))

    def _name(self, address):
        return self._world.hosts[address].name if address else "itself"

    def _show(self, value):
        match value:
            case TensorbidError():
                return f"an error: {value}"
            case Signed(message=Voucher() as voucher):
                final = f"final, proved by {voucher.proved:b}: " * voucher.is_final
                return f"({final}{voucher.earned} of {voucher.judged})"
            case Delivery():
                return f"task {value.number}"
            case Order():
                return f"task {value.assignment.message.number}"
            case wire.Report():
                return f"{value.tasks} held, {value.passed} passed {self._show(value.voucher)}"
            case wire.Acknowledgement() | wire.Collected():
                return self._show(value.report)
            case wire.Holdings():
                counts = f"{len(value.deliveries)} held, {value.passed} passed"
                return f"{counts} {self._show(value.final)}"
            case wire.Finishing():
                return self._show(value.final) or "no final voucher"
            case Fault():
                return f"task {value.number} is {'false' if value.replayed else 'not payable'}"
            case bool():
                return "insisted" * value
            case int():
                return str(value)
        return ""
