"""What the algorithm relies on in torch's engine. Run these on each new torch."""

import threading

import pytest
import torch

from rpcbackends._torch import COUNTS_USES
from rpcbackends.autograd import gradients
from rpcbackends.autograd.graph import Graph, edges_of
from rpcbackends.autograd.nodes import make_gate, rank_above_gates


def on_a_new_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def logged(tensor, order, name):
    tensor.grad_fn.register_hook(lambda *_: order.append(name))
    return tensor


def test_the_engine_obeys_a_sequence_number_that_was_set():
    x, order = torch.ones((), requires_grad=True), []
    nodes = {name: logged(x * 2, order, name) for name in "abcd"}
    for name, number in zip("abcd", (30, 10, 40, 20), strict=True):
        nodes[name].grad_fn._set_sequence_nr(number)
    torch.autograd.backward(list(nodes.values()))
    assert order == ["c", "a", "d", "b"]


def test_a_gate_runs_after_every_other_ready_node():
    x, order = torch.ones((), requires_grad=True), []
    root = logged(logged(x * 2, order, "inner") * 2, order, "outer")
    behind = logged(x * 3, order, "behind")
    graph = Graph(0)
    graph.walk(edges_of([root, behind]))
    rank_above_gates(graph.take_new_nodes())
    gate = make_gate(lambda: order.append("gate"), [behind])
    torch.autograd.backward([gate, root])
    assert order == ["outer", "inner", "gate", "behind"]


def test_the_first_node_of_a_thread_does_not_tie_with_a_gate():
    x = torch.ones((), requires_grad=True)
    for gate_first in (True, False):
        order = []
        first = logged(on_a_new_thread(lambda: x * 2), order, "first")
        assert first.grad_fn._sequence_nr() == 0
        graph = Graph(0)
        graph.walk(edges_of([first]))
        rank_above_gates(graph.take_new_nodes())
        gate = make_gate(lambda order=order: order.append("gate"), [x])
        torch.autograd.backward([gate, first] if gate_first else [first, gate])
        assert order == ["first", "gate"]


@pytest.mark.skipif(not COUNTS_USES, reason="with this torch, gradients are copied")
def test_reference_counts_tell_an_unshared_gradient_from_a_held_one():
    gradients.measure_unshared_gradients()
    holders = [
        lambda g: None,
        lambda g: g,
        torch.detach,
        lambda g: g[:1],
        torch.Tensor.numpy,
    ]
    verdicts, held = [], []
    for hold in holders:
        x = torch.ones(2, requires_grad=True)
        y = x * 2
        y.grad_fn.register_hook(lambda found, _, hold=hold: held.append(hold(found[0])))
        y.grad_fn.next_functions[0][0].register_prehook(
            lambda found: verdicts.append(
                gradients._count_holders(found) in gradients._unshared
            )
        )
        y.sum().backward()
    assert verdicts == [True, False, False, False, False]


def test_the_walk_enters_each_node_once_and_needs_no_recursion():
    x = torch.ones((), requires_grad=True)
    graph, y = Graph(0), x
    for _ in range(5000):
        y = y + y  # 2**5000 paths
    graph.walk(edges_of([y]))
    entered = len(graph._visited)
    graph.walk(edges_of([y + y]))
    assert (entered, len(graph._visited), list(graph.leaves)) == (5000, 5001, [x])
