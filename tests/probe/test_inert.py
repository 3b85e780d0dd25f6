"""The safe readers give what is stored, whatever the object would answer."""

import functools
import weakref

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kit.probe import inert, inert_torch


def refuse(*args, **kwargs):
    raise AssertionError("the script's code ran")


class Refusing(type):
    __eq__ = __instancecheck__ = __subclasscheck__ = refuse
    __hash__ = type.__hash__
    __name__ = property(refuse)


def hostile(base, *args):
    names = ("getattribute", "len", "iter", "getitem", "bool", "eq", "hash", "float", "int", "index", "str", "call")
    namespace = {f"__{name}__": refuse for name in names} | {"items": refuse, "size": property(refuse), "shared": 3}
    return Refusing("Hostile", (base,), namespace)(*args)


def test_attributes_are_those_that_are_stored():
    class Slotted:
        __slots__ = ("filled", "unfilled")

    value, inner = hostile(object), Slotted()
    inner.filled, value.inner = 1, inner

    found = [inert.attribute(value, path) for path in ("inner.filled", "inner.unfilled", "shared", "size", "items")]

    assert found == [1, None, 3, None, None]
    assert (inert.class_name(value), inert.is_a(value, dict), list(inert.attributes(value))) == (
        "Hostile",
        False,
        ["inner"],
    )
    assert inert.function_of(functools.partial(value)) is refuse


def test_subclasses_of_builtins_give_plain_values():
    assert inert.elements(hostile(list, [1, 2])) == inert.elements(hostile(tuple, [1, 2, 3]), 2) == [1, 2]
    assert inert.items(hostile(dict, {"a": 1})) == [("a", 1)]
    assert type(inert.text(hostile(str, "a"))) is str
    numbers = [hostile(int, 2), hostile(float, 0.5), np.float32(0.25), np.bool_(True), hostile(object), 1j]
    assert [inert.number(number) for number in numbers] == [2, 0.5, 0.25, 1, None, None]


def test_a_note_goes_with_its_object():
    notes, owner = inert.Notes(), hostile(object)
    notes.set(owner, hostile(object))
    note = weakref.ref(notes.get(owner))

    del owner

    assert note() is None


def test_no_subclass_or_mode_sees_a_tensor_being_read():
    class Watched(torch.Tensor):
        __torch_function__ = detach = item = classmethod(refuse)

    class Dispatched(torch.Tensor):
        __torch_dispatch__ = classmethod(refuse)

    class Functions(TorchFunctionMode):
        __torch_function__ = refuse

    class Operations(TorchDispatchMode):
        __torch_dispatch__ = refuse

    tensors = [torch.ones(1), torch.ones(1).as_subclass(Watched), torch.Tensor._make_wrapper_subclass(Dispatched, (1,))]

    assert [inert_torch.number(tensor) for tensor in tensors] == [1, 1, None]
    with Functions(), Operations():
        assert [inert_torch.number(tensor) for tensor in tensors] == [1, 1, None]


def test_parameters_are_named_as_torch_names_them():
    shared = torch.nn.Linear(1, 1)
    model = torch.nn.Sequential(shared, torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), shared))
    expected = [name for name, _ in model.named_parameters()]
    model.named_modules = model.named_parameters = refuse

    assert [name for name, _ in inert_torch.named_parameters(model)] == expected
