"""Band scheduling: consecutive calls on large tensors take turns, a few rows at a time.

Each band of an intermediate tensor is then read while it is still in the L2 cache. A tensor that
no other call uses shrinks to a rolling buffer. Kernels are unchanged: they get a range of their
work items, and pointers that are shifted so that the band's addresses fall into that buffer.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from workbench.backends.base import ARENA_ALIGNMENT
from workbench.backends.cpu.codegen.expression import RESULT_SLOT, MemoryAccess
from workbench.backends.cpu.codegen.kernel import FusedKernel, StreamingLoopNest
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.kernels.elements import MapKernel
from workbench.backends.cpu.planning.call_emission import make_call
from workbench.backends.cpu.planning.execution_plan import KernelCall, PlanEntry, list_views
from workbench.backends.cpu.planning.expression_builder import ExpressionBuilder
from workbench.backends.cpu.strided_view import ArenaBlock, StridedView, compute_span
from workbench.core.dtypes import UINT8
from workbench.utils.int_math import ceil_div

MIN_TENSOR_BYTES = 480 << 10  # smaller tensors stay in the L2 cache as they are
BAND_BYTES = 512 << 10  # of all tensors of a chain
_MAX_WEIGHT_BYTES = 256 << 10  # of a chain; each band reads them all
_MAX_CHAIN_CALLS = 8
_MAX_BANDS = 128  # this bounds the compile time
_MIN_ITEMS_PER_BAND = 16  # later calls lag by up to one item, which rolling buffers must keep
_MAX_BUFFER_BYTES = 1 << 40  # every shift of a rolling buffer is part of one copy of this size


def schedule_bands(entries: Sequence[PlanEntry], outputs: Sequence[StridedView]) -> list[PlanEntry]:
    """Return `entries` with chains of large calls split and interleaved. `outputs` stay whole."""
    users: dict[ArenaBlock, list[int]] = {}
    for index, views in enumerate([*map(list_views, entries), outputs]):
        for view in views:
            if isinstance(view.base, ArenaBlock):
                users.setdefault(view.base, []).append(index)
    scheduled: list[PlanEntry] = []
    start = 0
    while start < len(entries):
        calls = _find_chain(entries, start, users)
        stop = start + max(len(calls), 1)
        results = {_get_result_block(call): None for call in calls}
        local = [block for block in results if start <= users[block][0] and users[block][-1] < stop]
        scheduled += _interleave_calls(calls, local) if calls else entries[start:stop]
        start = stop
    return scheduled


def _get_result_block(call: KernelCall) -> ArenaBlock:
    block = call.operands[RESULT_SLOT].base
    assert isinstance(block, ArenaBlock)
    return block


def _find_chain(
    entries: Sequence[PlanEntry], start: int, users: dict[ArenaBlock, list[int]]
) -> list[KernelCall]:
    """Return calls from `start` that share large tensors, and leave the least for later calls."""
    calls: list[KernelCall] = []
    blocks: set[ArenaBlock] = set()
    live_bytes: dict[int, int] = {}  # after each call at which the chain may end
    constant_bytes: dict[int, int] = {}  # by `id`, as layers share their rows of padding
    shared_indices = {start}
    for index, call in enumerate(entries[start : start + _MAX_CHAIN_CALLS], start):
        if not isinstance(call, KernelCall) or index > max(shared_indices):
            break
        for base in (view.base for view in call.operands):
            if not isinstance(base, ArenaBlock):
                constant_bytes[id(base)] = base.nbytes
            elif base.size >= MIN_TENSOR_BYTES:
                shared_indices.update(i for i in users[base] if i < start + _MAX_CHAIN_CALLS)
        if len(shared_indices) == 1 or sum(constant_bytes.values()) > _MAX_WEIGHT_BYTES:
            break
        if not isinstance(call.kernel.loop_nest, StreamingLoopNest):
            break
        calls.append(call)
        blocks.update(view.base for view in call.operands if isinstance(view.base, ArenaBlock))
        if index > start and index in shared_indices:
            live_bytes[len(calls)] = sum(x.size for x in blocks if users[x][-1] > index)
    return calls[: min(reversed(live_bytes), key=live_bytes.__getitem__, default=0)]


class _Stage:
    """A call of a chain. Its work items below `done_count` are scheduled."""

    def __init__(self, call: KernelCall, band_count: int) -> None:
        loop_nest, expression = call.kernel
        min_items = band_count * _MIN_ITEMS_PER_BAND
        if isinstance(loop_nest, MapKernel) and loop_nest.rows == 1 and len(call.items) < min_items:
            # It computes a few values, such as the means of rows, and each band waits for some.
            loop_nest = replace(loop_nest, max_item_elements=ceil_div(loop_nest.width, min_items))
            kernel = FusedKernel(loop_nest, expression)
            call = call._replace(kernel=kernel, items=range(loop_nest.work_item_count))
        assert isinstance(loop_nest, StreamingLoopNest)
        self.call, self.done_count, self._loop_nest = call, 0, loop_nest
        loads = (node for node in expression.nodes if node.opcode == Opcode.LOAD)
        self._streamed_slots = {MemoryAccess.from_op(node).slot for node in loads}
        self.blocks = {
            slot: view.base
            for slot, view in enumerate(call.operands)
            if isinstance(view.base, ArenaBlock)
        }
        self.get_bytes = cache(self._compute_bytes)

    def _compute_bytes(self, slot: int, item: int) -> range:
        """Return the bytes of the block of operand `slot` that work item `item` may access."""
        view, (source, result, reduced) = (
            self.call.operands[slot],
            self._loop_nest.get_footprint(item),
        )
        if slot == RESULT_SLOT:
            elements = compute_span(view.dims, result)
        elif slot in self._streamed_slots:
            elements = compute_span(view.dims, reduced or result)
        elif slot == self.call.kernel.expression.slot_count:
            elements = source
        else:
            elements = None
        if elements is None:
            return range(self.blocks[slot].size)
        return range(
            *((view.start + i) * view.dtype.itemsize for i in (elements.start, elements.stop))
        )

    def count_ready_items(self, limit: int, writers: Sequence[_Stage]) -> int:
        """Return how many work items, up to `limit`, access only bytes that `writers` finished."""
        for writer in (x for x in writers if x.done_count < len(x.call.items)):
            final_bytes = writer.get_bytes(RESULT_SLOT, writer.done_count).start
            for slot in (
                slot for slot, block in self.blocks.items() if block is writer.blocks[RESULT_SLOT]
            ):
                stops = partial(self._get_stop, slot)
                limit = bisect_right(
                    self.call.items, final_bytes, self.done_count, limit, key=stops
                )
        return limit

    def _get_stop(self, slot: int, item: int) -> int:
        return self.get_bytes(slot, item).stop

    def round_up(self, count: int) -> int:
        """Extend `count` to the work items that share its last one's rows, and its packed input."""
        stops = partial(self._get_stop, RESULT_SLOT)
        return bisect_right(self.call.items, stops(count - 1), count, key=stops)


@dataclass
class _RollingBuffer:
    """Holds part of a tensor, from the byte `origin` on. Each band accesses one of its `spans`."""

    spans: list[range]
    block: ArenaBlock
    origin: int = 0


def _list_bands(stages: Sequence[_Stage], band_count: int) -> Iterator[list[range]]:
    """Yield the work items of each stage in each band: its share, if its inputs are ready."""
    band = 0
    while any(stage.done_count < len(stage.call.items) for stage in stages):
        ranges, band = [], band + 1
        for index, stage in enumerate(stages):
            first, item_count = stage.done_count, len(stage.call.items)
            # A stage that lags catches up gradually, so that no band is much larger than the rest.
            share = ceil_div(3 * item_count, 2 * band_count)
            limit = min(ceil_div(item_count * band, band_count), first + share, item_count)
            limit = max(stage.round_up(limit), first)
            stage.done_count = stage.count_ready_items(limit, stages[:index])
            ranges.append(range(first, stage.done_count))
        yield ranges


def _compute_live_span(
    stages: Sequence[_Stage], ranges: Sequence[range], block: ArenaBlock
) -> range:
    """Return the bytes of `block` from the first that is still needed to the last of this band."""
    starts, stops = [block.size], [0]
    for stage, items in zip(stages, ranges, strict=True):
        for slot in (slot for slot, other in stage.blocks.items() if other is block):
            if items.start < len(stage.call.items):
                starts.append(stage.get_bytes(slot, items.start).start)
            if items.stop:
                stops.append(stage.get_bytes(slot, items.stop - 1).stop)
    return range(min(starts) // ARENA_ALIGNMENT * ARENA_ALIGNMENT, max(stops))


def _interleave_calls(calls: Sequence[KernelCall], local: Sequence[ArenaBlock]) -> list[KernelCall]:
    """Return `calls` in bands. Of the blocks in `local`, those that shrink are replaced."""
    blocks = {x.base for call in calls for x in call.operands if isinstance(x.base, ArenaBlock)}
    band_count = min(ceil_div(sum(block.size for block in blocks), BAND_BYTES), _MAX_BANDS)
    stages = [_Stage(call, band_count) for call in calls]
    bands, buffers = list(_list_bands(stages, band_count)), {}
    for block in local:
        spans = [_compute_live_span(stages, ranges, block) for ranges in bands]
        size = ceil_div(max(map(len, spans)), ARENA_ALIGNMENT) * ARENA_ALIGNMENT
        if 3 * size <= 2 * block.size:
            buffers[block] = _RollingBuffer(spans, ArenaBlock(size))
    scheduled = []
    for band, ranges in enumerate(bands):
        for stage, items in zip(stages, ranges, strict=True):
            if not items:
                continue
            call = stage.call
            for buffer in (buffers[x] for x in stage.blocks.values() if x in buffers):
                if buffer.spans[band].stop > buffer.origin + buffer.block.size:
                    kept = range(buffer.spans[band].start, buffer.spans[band - 1].stop)
                    scheduled += [_make_shift_call(call, buffer, kept)] if kept else []
                    buffer.origin = kept.start
            operands = [_redirect_view(view, buffers) for view in call.operands]
            cycles = call.cycles * len(items) / len(call.items)
            scheduled.append(call._replace(operands=operands, items=items, cycles=cycles))
    return scheduled


def _redirect_view(view: StridedView, buffers: dict[ArenaBlock, _RollingBuffer]) -> StridedView:
    if not isinstance(view.base, ArenaBlock) or view.base not in buffers:
        return view
    buffer = buffers[view.base]
    return view._replace(base=buffer.block, start=view.start - buffer.origin // view.dtype.itemsize)


def _make_shift_call(user: KernelCall, buffer: _RollingBuffer, kept: range) -> KernelCall:
    """Return a call that moves the bytes `kept` to the start of `buffer`, in ascending order."""
    destination = StridedView(buffer.block, UINT8, ((_MAX_BUFFER_BYTES, 1),))
    builder = ExpressionBuilder()
    builder.add_access(destination._replace(start=kept.start - buffer.origin))
    loop_nest = MapKernel(_MAX_BUFFER_BYTES // ARENA_ALIGNMENT, ARENA_ALIGNMENT)
    items = range(ceil_div(len(kept), ARENA_ALIGNMENT))
    call = make_call(loop_nest, builder, destination, len(kept), user.groups)
    return call._replace(items=items, cycles=4 * len(items))
