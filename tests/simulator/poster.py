"""A poster: the real machines for its rounds and its leases, a plain auction, and its lies.

The rounds' machine hands out the tasks of every kind here. The real schedulers of batch jobs and
of live calls are not machines, so they are left out.
"""

from collections import Counter
from contextlib import suppress
from functools import partial

from market.base.errors import PeerError, TaskError, TensorbidError
from market.protocol import poster_lease, training_rounds, wire
from market.protocol.auction import pick_winners, without_failures
from market.protocol.closing import End
from market.protocol.lease import Contribution, Delivery, LeaseState, Worklog
from market.protocol.machine import Transition
from market.protocol.messages import Offer
from market.protocol.poster_lease import POSTER_LEASE, PosterLease
from market.protocol.pricing import LeaseCost, lease_units, rent, required_bond
from market.protocol.training_rounds import TRAINING_ROUNDS, TrainingRounds
from tests.simulator.clock import Wait
from tests.simulator.host import TICK, Driver, Process
from tests.simulator.scenario import CLOSING_FEE, POLL, TASK_SECONDS
from tests.simulator.work import FALSE_REPLY, FIRST_CHECKPOINT, blob

_MOST_AUCTIONS = 12


class JobError(TensorbidError):
    """The job cannot go on."""


class Poster(Process):
    def __init__(self, host):
        super().__init__(host)
        self._posting, self._scenario = self.world.posting, self.world.scenario
        self._terms, self._job = self._posting.terms, self.world.job
        self._shards, self._fresh, self._retired, self._failures = {}, set(), set(), Counter()
        self._evidence, self._heard, self._unjudged = {}, {}, {}
        self.later(0, lambda: self.spawn(self._run()))

    def take_up(self, _lease):
        pass

    def serves(self, name, reader):
        is_withheld = self.lie == "withholds_inputs" and reader.address in self.world.committee
        return name in self.disk.blobs and not is_withheld

    def serve(self, caller, _method, name, answer):
        shown = self._evidence.get(name.lease)
        self._heard.setdefault(name.lease, set()).add(caller)
        if shown and self.lie == "forges_evidence":
            claim = shown.result.message.model_copy(update={"output": blob("forged")})
            signed = self.random.choice((shown.result, self.party().sign(claim)))
            shown = shown.model_copy(
                update={"result": signed.model_copy(update={"message": claim})}
            )
        answer(wire.Evidence(deliveries=(shown,) if shown else ()))

    async def _run(self):
        """Take the job from its escrow to its refund, or carry on after a crash."""
        world, error = self.world, None if self.disk.posting else "its folder is lost"
        if self._job not in world.chain.confirmed.jobs:
            with suppress(PeerError):
                await world.open_job()
        while not error:
            self._retire_idle()
            error = await self._run_rounds(is_training=True)
            await self._disband()
            before = len(self._journal)
            await self._run_rounds(is_training=False)
            if len(self._journal) == before:
                break
            error = None
        with suppress(PeerError):
            await self._insist("close", self._terms)
        await self._disband()
        await self._run_rounds(is_training=False)
        world.end_job(self._journal, error)

    async def _insist(self, call, *arguments):
        while self.host.is_blind:
            await self.sleep(POLL)
        await self.transact(call, *arguments)

    @property
    def _journal(self):
        return self.disk.records.get("journal", ())

    async def _run_rounds(self, *, is_training):
        """Return why the rounds failed, if they did."""

        def begin(resume):
            def end(error):
                if driver.is_open:
                    driver.close()
                    self.clock.after(0, resume, error)

            def act(_driver, action):
                if isinstance(action, Transition) and action.target is training_rounds.DONE:
                    end(None)

            async def carry_out(_driver, work):
                try:
                    return await self._do(work)
                except JobError as error:
                    end(str(error))

            driver = Driver(self, TRAINING_ROUNDS, state, carry_out, act, "rounds")
            if is_training:
                self.later(max(0, self._terms.deadline - self.clock.now), end, "it is too late")
            driver.tell(TICK)

        state = TrainingRounds(
            plan=self.world.work,
            first_checkpoint=FIRST_CHECKPOINT,
            rounds=self._journal,
            follows_pace=True,
            is_training=is_training,
        )
        return await Wait(begin)

    async def _do(self, work):
        match work:
            case training_rounds.ReadLeases():
                closed = {name: each for name, each in self.leases.items() if not each.is_open}
                held = [self._shards.get(shard) for shard in range(self._scenario.shards)]
                states = [driver and driver.state for driver in held]
                paces = [state.paces if state else () for state in states]
                reserves = [s.log.lease.bid.units - s.log.units if s else 0 for s in states]
                return training_rounds.Leases(closed, paces, reserves)
            case training_rounds.Staff(assign):
                await self._staff(*assign)
            case training_rounds.Assign():
                return await self._perform(*work)
            case training_rounds.Merge(_, base, contributions):
                await self.sleep(self.random.uniform(0.1, 1.5))
                return self.world.work.merge(base, contributions)
            case training_rounds.Append(merged):
                self.disk.append("journal", merged)
            case training_rounds.Rewind(rounds):
                self.disk.records["journal"] = rounds
                self._fresh |= {driver.state.log.lease.id for driver in self._shards.values()}
        return None

    async def _perform(self, tasks, units_left, tasks_left):
        if self.lie == "vanishes" and tasks[0].parameters["round"] == self._scenario.turn:
            self.clock.after(self.random.uniform(0, 4), self.world.lose_poster)
        done, auctions = {}, 0
        while auctions < _MOST_AUCTIONS:
            auctions += self.clock.now > self._scenario.calm_at
            pending = {shard: task for shard, task in tasks.items() if shard not in done}
            await self._staff(pending, units_left, tasks_left)
            outcomes = await self._each([self._try(*each) for each in pending.items()])
            for shard, outcome in zip(pending, outcomes, strict=True):
                if isinstance(outcome, JobError):
                    raise outcome
                if outcome:
                    done[shard] = outcome
            if len(done) == len(tasks):
                return done
        raise JobError("miners keep failing")

    def _each(self, coroutines):
        def begin(resume):
            def finish(number, outcome):
                outcomes[number] = outcome
                if len(outcomes) == len(coroutines):
                    self.clock.after(0, resume, [outcomes[n] for n in sorted(outcomes)])

            outcomes = {}
            for number, coroutine in enumerate(coroutines):
                self.spawn(coroutine, partial(finish, number))

        return Wait(begin)

    async def _try(self, shard, task):
        """Return the task's contribution, or None once its lease has been given up."""
        driver = self._shards[shard]
        log, traits = driver.state.log, self._posting.spec.traits
        order = self._order(driver, task, is_fresh=log.lease.id in self._fresh or traits.is_batch)
        self._fresh.discard(log.lease.id)
        self._misbehave(driver, task)
        try:
            if traits.is_live:
                return await self._call(driver, order)
            contribution = await driver.ask(poster_lease.Perform(order))
            if contribution.output in self.world.work.garbage:
                raise TaskError("the update is not finite")
            if self.lie == "doubts_every_result" or self.random.random() < 0.05:
                self._doubt(contribution.delivery)
        except (PeerError, TaskError) as error:
            is_blamed = isinstance(error, wire.RefusedError) and error.blames_task
            with suppress(PeerError):
                if is_blamed and await driver.ask(poster_lease.ConfirmRefusal(order)):
                    raise JobError("miners cannot run the job") from None
            self._failures[log.lease.bid.miner] += 1
            if self._shards.get(shard) is driver:
                self._retire(self._shards.pop(shard).state.log.lease)
            return None
        return contribution

    def _doubt(self, delivery):
        name = wire.TaskName(lease=delivery.result.message.lease, number=delivery.number)
        for member in self.party().verifiers:
            self.spawn(
                self._send(member, wire.REPLAY, name), partial(self._note_passed, member, delivery)
            )

    def _note_passed(self, member, delivery, error):
        if error is None:
            self.world.promises.check_replayed(self.world.hosts[member], delivery)

    def _order(self, driver, task, *, is_fresh):
        self.disk.blobs.update(task.inputs)
        order = driver.state.order(task, is_fresh=is_fresh)
        self.world.promises.note_order(order)
        return order

    def _misbehave(self, driver, task):
        lease = driver.state.log.lease
        if self.lie == "orders_twice":
            other = task.model_copy(update={"parameters": task.parameters | {"twin": 1}})
            order = self._order(driver, other, is_fresh=True)
            self.later(0.05, lambda: self.spawn(self._send(lease.bid.miner, wire.ASSIGN, order)))
        if self.lie == "ends_leases_mid_task" and task.parameters["round"] == self._scenario.turn:
            self.later(self.random.uniform(0, 2), self._retire, lease)

    async def _send(self, to, method, body):
        await self.call(to, method, body, TASK_SECONDS)

    async def _call(self, driver, order):
        """Make a task of one live call, and wait until the committee has passed it."""
        log, seconds = driver.state.log, driver.state.seconds
        lease, miner = log.lease.id, log.lease.bid.miner
        call = wire.LiveCall(order=order, after=None)
        attested = await self.call(miner, wire.CALL, call, seconds)
        self._evidence[lease] = Delivery(order=order, result=attested)
        if len(self._heard.get(lease, ())) >= self._terms.threshold:
            raise PeerError("the verifiers are closing its lease")
        if attested.message.output == FALSE_REPLY:
            self.world.promises.note_false_reply(log.lease)
        name = wire.RunName(lease=lease, number=len(log))
        delivery = Delivery(order=order, result=await self.call(miner, wire.SEAL, name, seconds))
        log.validate_delivery(delivery)
        if delivery.result.message.output != attested.message.output:
            raise PeerError("it signed other replies than it sent")
        self._evidence[lease], units = delivery, log.units + order.task.units
        driver.request(poster_lease.Extend(delivery))
        name = wire.ResultName(lease=lease, number=len(log), passed=True)
        if (await driver.ask(poster_lease.Collect(name, units))).result != delivery.result:
            raise PeerError("it gave the verifiers another result")
        del self._evidence[lease]
        return Contribution(delivery=delivery, units=units)

    async def _staff(self, tasks, units_left, tasks_left):
        for shard, task in tasks.items():
            if (driver := self._shards.get(shard)) is None:
                continue
            log = driver.state.log
            has_room = log.has_room(task) or self.lie == "orders_past_the_reserve"
            if not (driver.is_open and has_room):
                self._retire(self._shards.pop(shard).state.log.lease)
        silent = 0
        while vacant := [shard for shard in tasks if shard not in self._shards]:
            if self.lie == "orders_past_the_reserve":
                units_left = max(task.units for task in tasks.values())
            won = await self._hold_auction(len(vacant), units_left, tasks_left)
            self._shards.update(zip(vacant, map(self._drive_lease, won), strict=False))
            if not won:
                is_freeing = any(self.leases[name].is_open for name in self._retired)
                silent += self.clock.now > self._scenario.calm_at and not is_freeing
                if silent > 3:
                    raise JobError("no miner bids, or no money is left")
                await self.sleep(TASK_SECONDS)

    async def _hold_auction(self, leases, needed, tasks):
        world, terms, spec = self.world, self._terms, self._posting.spec
        await self.sleep(0.5)
        working = (host.process and world.can_reach(self.host, host) for host in world.verifiers)
        if sum(map(bool, working)) < terms.threshold:
            return []
        if (job := world.chain.confirmed.jobs.get(self._job)) is None:
            return []
        fees = terms.fee * len(terms.committee) + job.coordinator_fee
        most_rent = rent(required_bond(spec, terms.max_price, tasks), CLOSING_FEE, terms.deadline)
        cost = LeaseCost(terms.max_price, fees, CLOSING_FEE, most_rent)
        units = lease_units(needed, leases, job.escrow, cost)
        bond = required_bond(spec, terms.max_price, tasks, units)
        offer = Offer(job=self._job, auction=0, units=units, bond=bond, expiry=terms.deadline)
        slashed = (each for each in self.leases.values() if each.state is LeaseState.SLASHED)
        barred = {lease.bid.miner for lease in slashed}
        bids = {
            signed.message: signed
            for host in world.miners
            if host.process and host.address not in barred and world.can_reach(self.host, host)
            if units >= needed and (signed := host.process.bid(offer, self._posting))
        }
        for name in [name for name in self._unjudged if not self.leases[name].is_open]:
            if self.leases[name].sound < self._unjudged.pop(name).state.log.units:
                self._failures[self.leases[name].bid.miner] += 1
        burdens = Counter(driver.state.log.lease.bid.miner for driver in self._shards.values())
        burdens.update({miner: terms.shards * count for miner, count in self._failures.items()})
        leases += self.lie == "hires_for_nothing"
        ranked = pick_winners(list(bids), leases, {}, burdens)
        if not (winners := without_failures(ranked, burdens, terms.shards)):
            return []
        with suppress(PeerError):
            await self._insist("hire", terms, [bids[bid] for bid in winners])
        self.look_at_chain()
        names = (bid.digest(world.domain) for bid in winners)
        return [self.leases[n] for n in names if n in self.leases and self.leases[n].is_open]

    def _drive_lease(self, lease):
        log = Worklog(lease, self._posting.spec, self.world.domain)
        state = PosterLease(party=self.party(), posting=self._posting, log=log)
        driver = self.drive(lease, POSTER_LEASE, state, lambda _, work: self.fetch(*work))
        self._unjudged[lease.id] = driver
        return driver

    def _retire(self, lease):
        if lease.id not in self._retired and self.leases[lease.id].is_open:
            self._retired.add(lease.id)
            self.see_closed(lease).request(End(self._posting))

    def _retire_idle(self):
        kept = {driver.state.log.lease.id for driver in self._shards.values()}
        for lease in self.leases.values():
            if lease.id not in kept:
                self._retire(lease)

    async def _disband(self):
        self._shards.clear()
        self.look_at_chain()
        while any(each.is_open for each in self.world.chain.head.leases.values()) or any(
            each.is_open for each in self.leases.values()
        ):
            self._retire_idle()
            await self.sleep(2 * POLL)
