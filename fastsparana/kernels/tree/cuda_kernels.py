"""The Triton kernels of the binary cells: one launch takes a batch through all its levels, up or down."""

# A level is cut into tiles of `ROWS` rows, and a tile's work into two steps, each shared out among programs by columns.
# Going up, the product gives the gates and then the gates give the states. Going down it is the other way round. The
# first step waits for the level before it, and the second for the first. A program takes its task from a counter when
# it starts, so it waits only for programs that have already started, however few the card runs at once.
#
# `plan` is what `batches.schedule` returns. Gates are kept as they were before their activation. The LSTM's are input,
# output and update, and for a parent also forget left and forget right.

# Triton has no syntax for the types of its tuples.
# mypy: disable-error-code="assignment, misc, has-type"

import triton
import triton.language as tl

SPACING = tl.constexpr(32)  # between counters, so that waiting for one does not slow another


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    s = x * x
    near_zero = x * (1 + s * (-1 / 3 + s * (2 / 15 - s * (17 / 315))))  # where the difference below would cancel
    return tl.where(s < 0.04, near_zero, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _start(
    counters: tl.tensor, plan: tl.tensor, ROWS: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr,
    UP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Take a task and wait for its inputs. A tile has `FIRST` tasks in its first step and `SECOND` in its second."""
    ticket = tl.atomic_add(counters, 1, sem="relaxed")
    tile, task = ticket // (FIRST + SECOND), ticket % (FIRST + SECOND)
    if not UP:
        tile = tl.num_programs(0) // (FIRST + SECOND) - 1 - tile
    entry = plan + 4 + 5 * tile
    row, level = tl.load(entry) + tl.arange(0, ROWS)[:, None], tl.load(entry + 2)
    own_level, own_tile = (level + 2) * SPACING, tile.to(tl.int64) * SPACING + SPACING // 2
    awaited = counters + tl.where(task < FIRST, own_level - SPACING if UP else own_level + SPACING, own_tile)
    expected = tl.where(task < FIRST, tl.load(entry + (3 if UP else 4)) * SECOND, FIRST)
    while tl.atomic_add(awaited, 0, sem="relaxed") < expected:
        pass
    tl.atomic_max(awaited, 0, sem="acquire")  # Triton drops an unused addition of zero
    tl.debug_barrier()
    return task, row, row < tl.load(entry + 1), level > 0, counters + tl.where(task < FIRST, own_tile, own_level)


@triton.jit
def _finish(counter: tl.tensor) -> None:
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release")


@triton.jit
def _product(
    left: tl.tensor, right: tl.tensor, live: tl.tensor, matrix: tl.tensor, column: tl.tensor,
    SPLIT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Some rows times these columns of `matrix`. A row's first `SPLIT` entries are at `left`, and the rest at `right`."""
    sums = tl.zeros((left.shape[0], column.shape[1]), tl.float32)
    for first in range(0, HEIGHT, DEPTH):
        across, down = first + tl.arange(0, DEPTH)[None, :], first + tl.arange(0, DEPTH)[:, None]
        inputs = tl.load(tl.where(across < SPLIT, left, right - SPLIT) + across, live & (across < HEIGHT), 0.0)
        weights = tl.load(matrix + down * WIDTH + column, (down < HEIGHT) & (column < WIDTH), 0.0)
        sums = tl.dot(inputs, weights, sums, input_precision="ieee")
    return sums


@triton.jit
def _pair(table: tl.tensor, parent: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    """What a table with an entry for each edge holds for the two children of each parent."""
    return tl.load(table + 2 * parent, live, 0), tl.load(table + 2 * parent + 1, live, 0)


@triton.jit
def _gates(own: tl.tensor, mask: tl.tensor, forgets: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    admit, emit = tl.sigmoid(tl.load(own, mask, 0.0)), tl.sigmoid(tl.load(own + SIZE, mask, 0.0))
    left, right = tl.load(own + 3 * SIZE, forgets, 0.0), tl.load(own + 4 * SIZE, forgets, 0.0)
    return admit, emit, _tanh(tl.load(own + 2 * SIZE, mask, 0.0)), tl.sigmoid(left), tl.sigmoid(right)


@triton.jit
def _row_of(
    leaves: tl.tensor, gates: tl.tensor, row: tl.tensor, parent: tl.tensor, SIZE: tl.constexpr, LSTM: tl.constexpr
) -> tl.tensor:
    return tl.where(parent < 0, leaves + row * (3 if LSTM else 1) * SIZE, gates + parent * (5 if LSTM else 1) * SIZE)


@triton.jit
def forward(
    counters: tl.tensor, plan: tl.tensor, leaves: tl.tensor, gates: tl.tensor, hidden: tl.tensor, memory: tl.tensor,
    transposed_weight: tl.tensor, bias: tl.tensor,
    SIZE: tl.constexpr, LSTM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `gates`, `hidden` and `memory`."""
    WIDTH: tl.constexpr = (5 if LSTM else 1) * SIZE
    PRODUCTS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    task, row, live, are_parents, counter = _start(
        counters, plan, ROWS, PRODUCTS, (SIZE + COLUMNS - 1) // COLUMNS, True
    )
    parent = row - tl.load(plan)
    left, right = _pair(plan + tl.load(plan + 1), parent, live & are_parents)
    column = tl.where(task < PRODUCTS, task, task - PRODUCTS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if task >= PRODUCTS:
        own, mask = _row_of(leaves, gates, row, parent, SIZE, LSTM) + column, live & (column < SIZE)
        if LSTM:
            forgets = mask & are_parents
            admit, emit, update, keep_left, keep_right = _gates(own, mask, forgets, SIZE)
            total = admit * update + keep_left * tl.load(memory + left * SIZE + column, forgets, 0.0)
            total += keep_right * tl.load(memory + right * SIZE + column, forgets, 0.0)
            tl.store(memory + row * SIZE + column, total, mask)
            tl.store(hidden + row * SIZE + column, emit * _tanh(total), mask)
        else:
            total = tl.load(own, mask, 0.0)
            tl.store(hidden + row * SIZE + column, tl.where(are_parents, _tanh(total), total), mask)
    elif are_parents:
        sums = _product(
            hidden + left * SIZE, hidden + right * SIZE, live, transposed_weight, column, SIZE, 2 * SIZE, WIDTH, DEPTH
        )
        sums += tl.load(bias + column, column < WIDTH, 0.0)
        tl.store(gates + parent * WIDTH + column, sums, live & (column < WIDTH))
    _finish(counter)


@triton.jit
def _received(
    inbox: tl.tensor, starts: tl.tensor, live: tl.tensor, column: tl.tensor, SIZE: tl.constexpr, LSTM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The gradients that each row's parents left for its hidden state and its memory, summed in a fixed order."""
    first, end = tl.load(starts, live, 0), tl.load(starts + 1, live, 0)
    d_hidden = tl.zeros((live.shape[0], column.shape[1]), tl.float32)
    d_memory, use, most = d_hidden, 0, tl.max(end - first)
    while use < most:
        for ahead in tl.static_range(4):  # a common word has many parents, and these loads overlap
            slot = first + use + ahead
            own, mask = inbox + slot * (2 if LSTM else 1) * SIZE + column, (slot < end) & (column < SIZE)
            d_hidden += tl.load(own, mask, 0.0)
            if LSTM:
                d_memory += tl.load(own + SIZE, mask, 0.0)
        use += 4
    return d_hidden, d_memory


@triton.jit
def backward(
    counters: tl.tensor, plan: tl.tensor, leaves: tl.tensor, gates: tl.tensor, hidden: tl.tensor, memory: tl.tensor,
    weight: tl.tensor, grad: tl.tensor, inbox: tl.tensor, d_leaves: tl.tensor, d_gates: tl.tensor,
    SIZE: tl.constexpr, LSTM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `d_leaves` and `d_gates`. A parent leaves the gradients of a child in that edge's own slot of `inbox`."""
    WIDTH: tl.constexpr = (5 if LSTM else 1) * SIZE
    SLOT: tl.constexpr = (2 if LSTM else 1) * SIZE
    CELLS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    task, row, live, are_parents, counter = _start(
        counters, plan, ROWS, CELLS, (2 * SIZE + COLUMNS - 1) // COLUMNS, False
    )
    parent = row - tl.load(plan)
    left_slot, right_slot = _pair(plan + tl.load(plan + 2), parent, live & are_parents)
    to_left, to_right = inbox + left_slot * SLOT, inbox + right_slot * SLOT
    column = tl.where(task < CELLS, task, task - CELLS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if task < CELLS:
        mask, d_own = live & (column < SIZE), _row_of(d_leaves, d_gates, row, parent, SIZE, LSTM) + column
        d_hidden, d_memory = _received(inbox, plan + tl.load(plan + 3) + row, live, column, SIZE, LSTM)
        d_hidden += tl.load(grad + row * SIZE + column, mask, 0.0)
        if LSTM:
            own, forgets = _row_of(leaves, gates, row, parent, SIZE, LSTM) + column, mask & are_parents
            admit, emit, update, keep_left, keep_right = _gates(own, mask, forgets, SIZE)
            left, right = _pair(plan + tl.load(plan + 1), parent, live & are_parents)
            left_memory = tl.load(memory + left * SIZE + column, forgets, 0.0)
            right_memory = tl.load(memory + right * SIZE + column, forgets, 0.0)
            squashed = _tanh(tl.load(memory + row * SIZE + column, mask, 0.0))
            d_memory += d_hidden * emit * (1 - squashed * squashed)
            tl.store(d_own, d_memory * admit * update * (1 - admit), mask)
            tl.store(d_own + SIZE, d_hidden * emit * squashed * (1 - emit), mask)
            tl.store(d_own + 2 * SIZE, d_memory * admit * (1 - update * update), mask)
            tl.store(d_own + 3 * SIZE, d_memory * keep_left * left_memory * (1 - keep_left), forgets)
            tl.store(d_own + 4 * SIZE, d_memory * keep_right * right_memory * (1 - keep_right), forgets)
            tl.store(to_left + SIZE + column, d_memory * keep_left, forgets)
            tl.store(to_right + SIZE + column, d_memory * keep_right, forgets)
        else:
            state = tl.load(hidden + row * SIZE + column, mask & are_parents, 0.0)
            tl.store(d_own, d_hidden * (1 - state * state), mask)
    elif are_parents:
        d_row = d_gates + parent * WIDTH
        d_pair = _product(d_row, d_row, live, weight, column, 0, WIDTH, 2 * SIZE, DEPTH)
        tl.store(tl.where(column < SIZE, to_left, to_right - SIZE) + column, d_pair, live & (column < 2 * SIZE))
    _finish(counter)
