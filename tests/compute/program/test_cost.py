from market.compute.program import cost
from market.compute.program.checker import check
from market.compute.program.primitives import Node, Program, View

X = Node("input", "float32", 1, numbers=(1,), name="x")


def effort(*nodes, fixed=()):
    check(program := Program(nodes, {"out": View(len(nodes) - 1, (), ())}))
    return cost.effort(program, fixed)


def test_work_that_is_done_once_is_free_only_while_it_is_small():
    def total(size):
        return Node("sum", "float32", 1, (View(0, (size,), (0,)),), (0,))

    constant = Node("constant", "float32", 1, numbers=(0,))
    assert effort(X, total(8), fixed={"x"}) == effort(X)
    assert effort(X, total(2**32), fixed={"x"}) > 2**32
    assert effort(constant, total(2**32)) > 2**32
    assert effort(Node("iota", "int64", 2**32)) > 2**32


def test_each_piece_of_an_assembly_costs_a_start():
    pieces = (View(0, (), ()),) * 1000
    assert effort(X, Node("assemble", "float32", 1, pieces, places=pieces)) > 1000 * cost.NODE
