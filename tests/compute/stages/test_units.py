from market.compute.program.cost import ELEMENT
from market.compute.program.tensors import vector
from market.compute.stages.calls import Put, TensorPiece
from market.compute.stages.units import upkeep_effort


def test_the_piece_that_makes_a_tensor_pays_for_all_of_it():
    def effort(start):
        piece = TensorPiece(shelf="gradient", index=0, size=size, start=start, stop=start + 1)
        return upkeep_effort(Put(pieces=(piece,)), [vector("weight", size)])

    size = 10**9
    assert effort(0) - effort(1) == ELEMENT * size
