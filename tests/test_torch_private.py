"""What truezero assumes of torch's private APIs. The audit's and the planner's are pinned by their own tests."""

import sys
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.ranks import run_ranks
from truezero import torch_private
from truezero.semantics.proxy import Proxy


def test_versions_count_in_place_operations_but_not_writes_through_data():
    tensor = torch.zeros(4)
    tensor.data.add_(1)
    assert torch_private.version_of(tensor) == 0
    tensor[:2].add_(1)
    tensor.detach().add_(1)
    assert torch_private.version_of(tensor) == 2


def test_storages_tell_their_identity_and_their_users():
    tensor = torch.zeros(4)
    assert torch_private.other_users_of_storage(tensor) == 0
    view, array = tensor[1:], tensor.numpy()
    assert torch_private.other_users_of_storage(tensor) == 2
    assert torch_private.view_base(view) is torch_private.view_base(tensor) is tensor
    assert torch_private.storage_id(view) == torch_private.storage_id(tensor) != torch_private.storage_id(view + 1)
    assert torch_private.storage_id(tensor.to_sparse()) == 0
    del view, array
    assert torch_private.other_users_of_storage(tensor) == 0


def test_a_hollow_tensor_dispatches_and_shows_what_is_written():
    seen = []

    class Hollow(torch.Tensor):
        __torch_function__ = torch_private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(len(torch_private.written_arguments(func, args, kwargs or {})))
            return args[0]

    hollow = torch_private.hollow_tensor(Hollow, torch.empty(2, 3, device="meta"), torch.device("cpu"))
    hollow.mul_(2), hollow.mul(2)
    assert (hollow.shape, seen) == ((2, 3), [1, 0])


def test_subclasses_can_be_switched_off():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise LookupError

    loud = torch.zeros(2).as_subclass(Loud)
    with torch_private.subclasses_off():
        assert loud.numel() == 2
    with pytest.raises(LookupError):
        loud.numel()


def test_forbidden_memory_raises_through_any_view():
    tensor, plain = torch.ones(3), torch.ones(3)
    torch_private.forbid_access(tensor, "keep out")
    assert tensor.expand(2, 3).detach().shape == (2, 3)
    with pytest.raises(RuntimeError, match="keep out"):
        tensor[1:].sum()
    with torch_private.metadata_only():
        assert torch.zeros_like(tensor).tolist() == [0, 0, 0]
    with torch.inference_mode():
        tensor.data = plain
    assert torch.tensor([2j]).conj().imag.clone().item() == -2  # Lazily negated, and not forbidden.


def test_a_cast_of_a_module_is_recognised_when_it_reads_a_gradient():
    class Telling(torch.nn.Parameter):
        @property
        def grad(self):
            answers.append(torch_private.read_by_module_cast())

    answers, module = [], torch.nn.Module()
    module.weight = Telling(torch.ones(1))
    module.double()
    assert module.weight.grad is None and answers == [True, False]


def test_a_function_that_starts_no_graph_is_left_alone_with_its_callees():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def callee(x):
        return x.sin()

    def left_alone(x):
        return callee(x.cos())

    def outer(x):
        return left_alone(x)

    torch_private.starts_no_graph(left_alone)
    torch.compile(torch_private.transparent(outer), backend=backend)(torch.ones(1))
    assert not graphs
    torch.compile(lambda x: left_alone(x), backend=backend, fullgraph=True)(torch.ones(1))
    assert len(graphs) == 1


def test_unobserved_work_escapes_inference_mode_and_dispatch_modes():
    seen = []
    with torch.inference_mode(), torch_private.watching_results(seen.append), torch_private.unobserved():
        made = torch.ones(2, requires_grad=True) * 2
    assert not (seen or made.is_inference() or made.requires_grad)


@pytest.mark.parametrize("enabled", [True, False])
def test_unobserved_work_leaves_the_gradient_mode_as_it_was(enabled):
    with torch.set_grad_enabled(enabled):
        with torch_private.unobserved():
            assert not torch.is_grad_enabled()
        assert torch.is_grad_enabled() == enabled


def test_backward_is_known_and_calls_back_at_its_end():
    events, leaf = [], torch.ones(1, requires_grad=True)

    def hook(gradient):
        torch_private.call_after_backward(lambda: events.append(leaf.grad.item()))
        events.append(torch_private.in_backward())

    leaf.register_hook(hook)
    (leaf * 3).backward()
    assert (events, torch_private.in_backward()) == ([True, 3], False)


def test_saved_tensor_hooks_form_a_stack_that_transforms_forbid():
    hooks = (lambda tensor: tensor, lambda packed: packed)
    assert torch_private.current_saved_hooks() is None and torch_private.saved_hooks_allowed()
    torch_private.push_saved_hooks(hooks)
    top = torch_private.current_saved_hooks()
    torch_private.pop_saved_hooks()
    assert (top, torch_private.current_saved_hooks()) == (hooks, None)
    assert torch.func.grad(lambda x: x * torch_private.saved_hooks_allowed())(torch.ones(())) == 0


def test_step_hooks_run_once_around_many_steps():
    optimizer, events = torch.optim.SGD([torch.zeros(1)]), []
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))
    with torch_private.step_hooks_run_once(optimizer):
        optimizer.step(), optimizer.step()
    optimizer.step()
    assert events == ["before", "after"] * 2


def test_the_profiler_and_running_statistics_are_recognised():
    def run():
        with torch.profiler.profile():
            inside = torch_private.profiling()
        return inside, torch_private.profiling()

    assert run_ranks(run, 1) == [(True, False)]
    norms = [nn.BatchNorm2d(2), nn.InstanceNorm1d(2), nn.LayerNorm(2)]
    assert [torch_private.keeps_running_statistics(norm) for norm in norms] == [True, False, False]


def test_the_compiler_keeps_out_and_names_its_failures():
    def broken(graph, inputs):
        raise NotImplementedError

    def run():
        outside = torch_private.never_compiled(lambda x: (x + 1, torch.compiler.is_compiling()))
        assert torch.compile(lambda x: outside(x * 2), backend="eager")(torch.ones(1))[1] is False
        with pytest.raises(RuntimeError) as raised, torch_private.region_settings():
            torch.compile(lambda x: x + 2, backend=broken)(torch.ones(1))
        return torch_private.is_compiler_failure(raised.value), torch_private.is_compiler_failure(RuntimeError())

    assert run_ranks(run, 1) == [(True, False)]


def test_groups_take_a_new_timeout_and_the_store_is_shared():
    def run():
        group = dist.new_group()
        torch_private.set_group_timeout(group, timedelta(seconds=0.2))
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.all_reduce(torch.ones(1), group=group)
            torch_private.default_store().set("news", "timed out")
        return torch_private.default_store().get("news")

    assert run_ranks(run) == [b"timed out"] * 2


def test_a_thread_local_reaches_backward_and_no_other_thread():
    seen, leaf = [], torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: seen.append(torch_private.thread_local("key")))
    with torch_private.thread_local_set("key", "value"):
        leaf.backward()
        thread = threading.Thread(target=lambda: seen.append(torch_private.thread_local("key")))
        thread.start()
        thread.join()
    assert [*seen, torch_private.thread_local("key")] == ["value", None, None]


def test_every_backward_pass_goes_through_an_entry(monkeypatch):
    calls, leaf = [], torch.ones(1, requires_grad=True)
    for owner, name in torch_private.BACKWARD_ENTRIES:
        run = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, run=run, **kwargs: calls.append(1) or run(*args, **kwargs))
    (leaf * 2).backward()
    torch.autograd.grad(leaf * 2, leaf)
    assert len(calls) == 2


def test_a_checkpoint_begins_with_the_function_that_recomputes(monkeypatch):
    begin, recomputed = getattr(*torch_private.CHECKPOINT_BEGIN), []

    def watched(frame, recompute, *args):
        begin(frame, lambda *inputs: recomputed.append(1) or recompute(*inputs), *args)

    monkeypatch.setattr(*torch_private.CHECKPOINT_BEGIN, watched)
    output = torch.utils.checkpoint.checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False)
    assert not recomputed
    output.backward()
    assert recomputed == [1]


def test_a_node_knows_its_function():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    assert torch_private.function_of(Double.apply(torch.ones(1, requires_grad=True)).grad_fn) is Double


def test_a_custom_forward_and_a_module_call_are_recognised():
    seen = []

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                seen.append(torch_private.inside_custom_forward())
            return x

    module = nn.Identity()
    module.register_forward_hook(lambda *_: seen.append(torch_private.calls_under_way(module) == 1))
    module(Function.apply(torch.ones(1)))
    assert seen == [True, True]
    assert not torch_private.inside_custom_forward() and not torch_private.inside_module_call()


def test_subclasses_dispatch_again_as_in_a_script():
    seen = []
    watching = torch_private.dispatch_mode(lambda func, args, kwargs: seen.append(func) or func(*args, **kwargs))
    with watching, torch_private.unobserved():
        torch.ones(1)
        with torch_private.as_in_a_script():
            torch.zeros(1)
    assert seen == [torch.ops.aten.zeros.default]


def test_every_collective_passes_through_the_c10d_operators():
    def main():
        seen = []

        def run(name, arguments, launch):
            seen.append((name, torch_private.ranks_in_this_job(arguments["process_group"])))
            return launch({})

        kernels, peer = torch_private.around_collectives(run, Proxy), 1 - dist.get_rank()
        dist.all_reduce(count := torch.ones(()))
        sending = dist.isend(count, peer)
        dist.recv(torch.ones(()), peer), sending.wait()
        del kernels
        assert count == 2
        assert seen == [(name, [0, 1]) for name in ("allreduce_", *torch_private.POINT_TO_POINT[:2])]

    run_ranks(main)


def test_new_groups_tell_their_timeouts_and_come_from_one_function():
    def main():
        made, (owner, name) = [], torch_private.NEW_GROUP
        create = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: made.append(create(*args, **kwargs)) or made[-1])
        assert [dist.new_group(timeout=timedelta(seconds=77))] == made
        assert torch_private.chosen_timeout(made[0]) == timedelta(seconds=77)
        assert torch_private.chosen_timeout(dist.group.WORLD) is None
        assert isinstance(torch_private.host_backend(made[0]), dist.ProcessGroupGloo)

    run_ranks(main)


def test_a_backward_pass_tells_what_becomes_of_a_leafs_gradient_and_which_node_it_is_in():
    weight, other, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []

    def loss():
        product = weight * other
        later = torch_private.next_node_number()
        product.register_hook(lambda _: seen.append(torch_private.fate_of_gradient(weight)))
        product.register_hook(lambda _: seen.append(torch_private.is_in_node_before(later)))
        return product.sum()

    loss().backward()
    loss().backward(inputs=[other])
    torch.autograd.grad(loss(), weight)
    torch.autograd.grad(loss(), other)
    assert seen[::2] == ["accumulated", "unused", "returned", "unused"] and all(seen[1::2])


def test_autograd_grad_names_its_targets():
    weight, (owner, name) = torch.ones(1, requires_grad=True), torch_private.BACKWARD_ENTRIES[0]
    with mock.patch.object(owner, name, side_effect=getattr(owner, name)) as run:
        torch.autograd.grad(weight.sum(), weight)
        weight.sum().backward()
        seen = [list(map(id, torch_private.targets_of_grad(*call))) for call in run.call_args_list]
    assert seen == [[id(weight)], []]


@pytest.mark.parametrize("retained", [False, True])
def test_a_backward_pass_knows_whether_it_keeps_its_graph(retained):
    seen, weight = [], torch.ones(1, requires_grad=True)
    weight.register_hook(lambda gradient: seen.append(torch_private.keeps_graph()))
    weight.sum().backward(retain_graph=retained)
    assert seen == [retained]


def test_hooks_and_parameters_can_be_listed_and_replaced():
    layer, hooks = nn.Linear(1, 1), [print, repr, len]
    layer.register_forward_hook(hooks[0])
    layer.weight.register_hook(hooks[1])
    layer.weight.register_post_accumulate_grad_hook(hooks[2])
    assert [hook for table in torch_private.hooks_of(layer) for hook in table.values()] == hooks[:1]
    assert [hook for table in torch_private.gradient_hooks_of(layer.weight) for hook in table.values()] == hooks[1:]
    with nn.modules.module.register_module_forward_hook(print):
        assert [hook for table in torch_private.global_module_hooks() for hook in table.values()] == [print]
    torch_private.parameter_table(layer)["weight"] = stand_in = torch.ones(1, 1)
    assert layer.weight is stand_in


def test_the_allocators_settings_can_be_read_and_put_back():
    before = torch_private.allocator_settings()
    torch_private.set_allocator_settings("expandable_segments:False")
    assert torch.__version__ < "2.12" or torch_private.allocator_settings() == "expandable_segments:False"
    torch_private.set_allocator_settings(before)
    assert torch_private.allocator_settings() == before


def test_a_thread_local_value_has_as_many_references_afterwards():
    values = [object(), object()]
    before = list(map(sys.getrefcount, values))
    with torch_private.thread_local_set("test", values[0]), torch_private.thread_local_set("test", values[1]):
        assert torch_private.thread_local("test") is values[1]
    assert list(map(sys.getrefcount, values)) == before and torch_private.thread_local("test") is None


def test_a_module_with_a_loader_or_a_hook_of_its_own_is_recognised():
    hooked = torch.nn.Linear(2, 2)
    hooked.register_load_state_dict_pre_hook(lambda *_: None)
    modules = torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), hooked
    assert [torch_private.loads_by_copying(module) for module in modules] == [True, False, False]
