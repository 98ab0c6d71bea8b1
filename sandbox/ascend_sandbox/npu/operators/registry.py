"""Binds models to schemas, so that an unmodelled operator or option raises by name."""

import collections
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch

from ascend_sandbox.npu import schemas
from ascend_sandbox.npu.modules import NotEmulatedError, refusing
from ascend_sandbox.npu.operators import limits

Model = TypeVar("Model", bound=Callable[..., Any])

MODELS: dict[tuple[str, str], Callable[..., Any]] = {}
# How often this process has run each model, which tells tests the branch that an engine took.
calls: collections.Counter[str] = collections.Counter()
# torch drops a library's operators when the library object is collected.
_libraries: list[Any] = []


def models(namespace: str, operator: str = "") -> Callable[[Model], Model]:
    """Declare a function the model of the operator of its name, or of `operator`.

    Its parameters carry the schema's names; those it leaves out are unmodelled.
    """

    def declare(model: Model) -> Model:
        MODELS[namespace, operator or model.__name__] = model
        return model

    return declare


class UnmodelledValueError(Exception):
    """Raised by a model; the registry adds the operator's name."""


class KernelRefusalError(RuntimeError):
    """An input that the real kernel refuses, or would get wrong."""


def require(option: str, value: Any, *modelled: Any) -> None:
    """Raise unless an option has a value that the model covers."""
    if value not in modelled:
        raise UnmodelledValueError(f"{option}={value!r}")


def check(holds: bool, otherwise: str) -> None:
    """Enforce a limit of the real kernel. The text follows the operator's name."""
    if not holds:
        raise KernelRefusalError(otherwise)


def _check_limits(operator: str, given: dict[str, Any]) -> None:
    for option, allowed in limits.DATA_TYPES.get(operator, {}).items():
        if (tensor := given.get(option)) is not None and tensor.dtype not in allowed:
            raise KernelRefusalError(f"takes no {option} of {tensor.dtype}")
    if option := limits.NOT_EMPTY.get(operator, ""):
        check(given[option].numel() != 0, f"takes no empty {option}")


def _kernel(name: str, schema: Any, model: Callable[..., Any]) -> Callable[..., Any]:
    order = [argument.name for argument in schema.arguments]
    defaults = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
    modelled = list(inspect.signature(model).parameters)
    if unknown := set(modelled) - set(order):
        raise TypeError(f"The model of {name} takes {sorted(unknown)}, which its schema lacks")
    modelled_defaults = {option: defaults[option] for option in modelled if option in defaults}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(order, args, strict=False), **kwargs)
        for option in given.keys() - modelled:
            value = given.pop(option)
            if (
                isinstance(value, torch.Tensor)
                or option not in defaults
                or value != defaults[option]
            ):
                raise NotEmulatedError(f"Option {option} of {name}")
        calls[model.__name__] += 1
        try:
            _check_limits(model.__name__, given)
            return model(**(modelled_defaults | given))
        except UnmodelledValueError as error:
            raise NotEmulatedError(f"{name} with {error}") from None
        except KernelRefusalError as error:
            raise KernelRefusalError(f"{name} {error}") from None

    return kernel


def _writing_to_out(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The `.out` overload of attention, which graphs use. Its callers ignore the second output."""

    def write(*args: Any, out: list[torch.Tensor], workspace: Any = None, **kwargs: Any) -> Any:
        out[0].copy_(kernel(*args, **kwargs)[0])
        return tuple(out)

    return write


def _workspace(*_args: Any, **_kwargs: Any) -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8)


def _kernels(namespace: str, operators: dict[str, str]) -> dict[str, Callable[..., Any]]:
    kernels = {
        operator: _kernel(f"{namespace}::{operator}", torch._C.parse_schema(schema), model)
        for operator, schema in operators.items()
        if (model := MODELS.get((namespace, operator)))
    }
    for operator in list(kernels):
        if (sizing := f"_{operator}_get_max_workspace") in operators:
            kernels[sizing] = _workspace
            kernels[f"{operator}.out"] = _writing_to_out(kernels[operator])
    return kernels


def define(namespace: str, model: Callable[..., None], written: tuple[str, ...]) -> None:
    """Define an operator for which upstream has no schema, with its model's own signature."""
    name = model.__name__
    schema = name + torch.library.infer_schema(model, mutates_args=written)
    library = torch.library.Library(namespace, "FRAGMENT")
    _libraries.append(library)
    library.define(schema)
    kernel = _kernel(f"{namespace}::{name}", torch._C.parse_schema(schema), model)
    library.impl(name, kernel, "CompositeExplicitAutograd")


def register_all(torch_npu: ModuleType) -> None:
    """Define every operator that upstream has, with its model or with a refusal."""
    known = schemas.load().namespaces
    if stray := [key for key in MODELS if key[1] not in known[key[0]]]:
        raise TypeError(f"Upstream has no schema for {stray}")
    for namespace, operators in known.items():
        library = torch.library.Library(namespace, "FRAGMENT")
        _libraries.append(library)
        kernels = _kernels(namespace, operators)
        for operator, schema in operators.items():
            library.define(schema)
            kernel = kernels.get(operator) or refusing(f"{namespace}::{operator}")
            library.impl(operator, kernel, "CompositeExplicitAutograd")
        if namespace != "_C_ascend":
            for name in {operator.removesuffix(".out") for operator in operators}:
                setattr(torch_npu, name, getattr(getattr(torch.ops, namespace), name))
